#include "protocol/lease.h"

namespace tx {
namespace {

constexpr size_t kChunksAhead = 2;  // one is packed while the other is read
// Limits how many bounce buffers a stalled reader can tie up.
constexpr size_t kBounceBuffersPerLink = 8;
// How long a lease outlives its link, for reads that are still in flight.
constexpr Duration kLinger = 2s;

std::vector<const Region*> pointers_to(const std::vector<Region>& regions) {
  std::vector<const Region*> pointers;
  for (const Region& region : regions) pointers.push_back(&region);
  return pointers;
}

}  // namespace

Lease::Lease(std::shared_ptr<Exporter> exporter, LeaseId id, std::shared_ptr<OwnerEnd> end,
             Tensors tensors, uint64_t flags)
    : exporter_(std::move(exporter)),
      link_(*exporter_->link),
      scheduler_(link_.transports.scheduler),
      id_(id),
      end_(std::move(end)),
      tensors_(std::move(tensors)),
      pushed_(flags & LeaseRequest::kPushed),
      plan_(
          link_.transports, end_->running->source, pointers_to(tensors_.regions),
          {.host = end_->connection->host_access,
           .gpu = flags & LeaseRequest::kStageGpu ? Access::kNone : end_->connection->gpu_access,
           .chunk_size = end_->connection->chunk_size,
           .shortest_run =
               pushed_ ? SIZE_MAX : std::max(end_->connection->shortest_run, kShortestDescribedRun),
           .counted = !(flags & LeaseRequest::kTrial)}),
      announced_(id.second != kGrantedLease) {}

bool Lease::grant() {
  if (!plan_.prepare_if_warm()) return false;
  if (!tensors_.fence) return serve(), true;
  // The real chunk has to wait for the fence, so announce the grant with an empty one.
  Chunk empty;
  send(empty);
  scheduler_.wake(*this);
  return true;
}

void Lease::handle(FrameType type, std::string_view body) {
  if (type == FrameType::kRelease) {
    confirm_ = !body.empty();
    stage_ = Stage::kClosing;
    // Finish at once if possible. The Pull that follows may end the send, and by then nothing may
    // hold the send's tensors.
    if (stop() && plan_.close(*this)) return finish();
  } else if (stage_ != Stage::kServing || !end_->is_usable()) {
    return;
  } else if (type == FrameType::kPush) {
    on_push(body);
  } else {
    require(!chunks_.empty() && chunks_.front().sent, "a chunk is done before it was sent");
    drop(chunks_.begin());
  }
  scheduler_.wake(*this);
}

void Lease::withdraw() {
  if (stage_ != Stage::kServing) return;
  stage_ = Stage::kStopped;
  stop();
  scheduler_.wake(*this);
}

void Lease::linger() {
  withdraw();
  link_.transports.add_lingering(shared_from_this());
  linger_until_ = {};
  scheduler_.wake(*this);
}

void Lease::advance() {
  if (stage_ == Stage::kServing && end_->is_usable()) {
    if (const auto error = error_of([&] { serve(); })) end_->fail(error->what());
  }
  if (stage_ == Stage::kServing && !end_->is_usable()) stage_ = Stage::kStopped;
  if (linger_until_ == Time())
    scheduler_.wake_at(linger_until_ = scheduler_.now() + kLinger, *this);
  if (stage_ == Stage::kStopped) {
    if (stop() && end_->reclaimed) {
      while (!chunks_.empty()) drop(chunks_.begin());
    }
    if (scheduler_.now() >= linger_until_ || link_.transports.closing()) stage_ = Stage::kClosing;
  }
  if (stage_ == Stage::kClosing && stop() && plan_.close(*this)) finish();
}

void Lease::serve() {
  check_pushes();
  if (!has_passed_fence() || !plan_.prepare(*this)) return;
  while (true) {
    if (chunks_.empty() || chunks_.back().sent) {
      if (plan_.position() == plan_.size() || chunks_.size() == kChunksAhead) return;
      chunks_.emplace_back();
    }
    Chunk& chunk = chunks_.back();
    if ((!chunk.built && !build(chunk)) || chunk.staged.copying()) return;
    if (const auto error = chunk.staged.error()) throw *error;
    send(chunk);
    if (chunk.staged.size > 0) continue;
    drop(std::prev(chunks_.end()));
  }
}

bool Lease::has_passed_fence() {
  if (tensors_.fence) fence_wait_ = scheduler_.track(wait_for(std::move(tensors_.fence)), *this);
  if (fence_wait_ && fence_wait_->done() && fence_wait_->error()) throw *fence_wait_->error();
  return !fence_wait_ || fence_wait_->done();
}

// Fills in the chunk's descriptors and starts packing its staged bytes. Returns false if it has to
// wait for a bounce buffer.
bool Lease::build(Chunk& chunk) {
  if (plan_.has_more_to_stage() && !chunk.counted) {
    if (exporter_->bounce_buffers_ >= kBounceBuffersPerLink) {
      exporter_->waiting_for_buffers_.add(*this);
      return false;
    }
    ++exporter_->bounce_buffers_;
    chunk.counted = true;
  }
  if (!plan_.claim_buffer(chunk.staged, *this, end_.get())) return false;
  for (size_t pieces = 0; pieces < kMaxChunkPieces; ++pieces) {
    const std::optional<Plan::Piece> piece = plan_.next_to_describe(chunk.staged);
    if (!piece) break;
    if (piece->registration) end_->send_key(*piece->registration);
    chunk.descriptors.push_back({piece->registration ? piece->registration->serial : 0,
                                 piece->address, piece->size, piece->strided});
  }
  plan_.copy(chunk.staged, Direction::kPack, *this);
  return chunk.built = true;
}

void Lease::send(Chunk& chunk) {
  uint64_t flags = chunk.staged.size > 0 ? uint64_t(ChunkHeader::kStaged) : 0;
  if (!std::exchange(announced_, true)) flags |= ChunkHeader::kGrant;
  link_.post(FrameType::kChunk, id_.first, id_.second,
             encode_chunk({end_->number, flags}, chunk.descriptors));
  chunk.sent = true;
  for (const Descriptor& descriptor : std::exchange(chunk.descriptors, {})) {
    if (pushed_) unpushed_.push_back({descriptor.base, descriptor.size});
  }
}

// The reader may ask only for the next bytes that chunks have described.
void Lease::on_push(std::string_view body) {
  Reader in(body);
  const auto request = in.get<PushRequest>();
  std::vector<Span> spans;
  for (uint64_t size : in.array<uint64_t>()) {
    require(!unpushed_.empty() && size > 0 && size <= unpushed_.front().size,
            "a push does not fit its lease");
    Span& next = unpushed_.front();
    spans.push_back({next.address, size});
    next = {next.address + size, next.size - size};
    if (next.size == 0) unpushed_.pop_front();
  }
  require(!spans.empty(), "an empty push");
  const auto error = error_of([&] {
    const Connection::PostedPush transfer =
        end_->connection->send(request.batch, std::move(spans), std::string(in.rest()));
    pushes_.push_back({transfer, request.notify_launch && transfer.launched});
    scheduler_.track(transfer.ended, *this);
    if (pushes_.back().notify_launch) scheduler_.track(transfer.launched, *this);
  });
  if (error) end_->fail(error->what());
}

void Lease::check_pushes() {
  std::erase_if(pushes_, [&](Push& push) {
    const auto& [ended, launched] = push.transfer;
    const bool over = ended->done();
    if (over && ended->error()) throw *ended->error();
    if (push.notify_launch && launched->done() && !launched->error()) {
      link_.post(FrameType::kLaunched, id_.first, id_.second);
      push.notify_launch = false;
    }
    return over;
  });
}

bool Lease::stop() {
  plan_.abandon();
  scheduler_.cancel(fence_wait_);
  for (const Push& push : pushes_) scheduler_.cancel(push.transfer.ended);
  std::erase_if(pushes_, [](const Push& push) { return push.transfer.ended->done(); });
  if (chunks_.empty() || chunks_.back().sent) return pushes_.empty();
  chunks_.back().staged.cancel(scheduler_);
  if (chunks_.back().staged.copying()) return false;
  drop(std::prev(chunks_.end()));
  return pushes_.empty();
}

void Lease::drop(std::list<Chunk>::iterator chunk) {
  if (chunk->counted) {
    --exporter_->bounce_buffers_;
    exporter_->waiting_for_buffers_.wake_all(scheduler_);
  }
  chunks_.erase(chunk);
}

void Lease::finish() {
  const std::shared_ptr<Task> alive = shared_from_this();
  stage_ = Stage::kEnded;
  while (!chunks_.empty()) drop(chunks_.begin());
  if (confirm_) link_.post(FrameType::kReleased, id_.first, id_.second, end_->failure);
  Tensors tensors = std::exchange(tensors_, {});
  if (linger_until_ != kNever) {
    link_.transports.remove_lingering(*this, std::make_shared<Tensors>(std::move(tensors)));
  }
  exporter_->leases_.erase(id_);
}

}  // namespace tx
