#include "protocol/chunk_reader.h"

namespace tx {
namespace {

using Mode = Connection::Mode;
using Cause = ChunkReader::Failure::Cause;

// The stall timeout is split into rounds, each of which ends when the owner answers a Query. So if
// either process is paused, however long, that uses up one round at most.
constexpr unsigned kStallRounds = 5;
constexpr Duration kPushStallTimeout = 20s;
// Between hosts, the batch size is halved when a batch takes longer than this.
constexpr Duration kPacedBatchTime = 200ms;

bool is_running(const RequestPtr& request) { return request && !request->done(); }

}  // namespace

ChunkReader::ChunkReader(Task& task, Transports& transports, Importer* importer, ReaderEndPtr end,
                         std::vector<const Region*> destinations, uint64_t lease_flags)
    : task_(task),
      scheduler_(transports.scheduler),
      importer_(importer),
      end_(std::move(end)),
      connection_(end_->connection.get()),
      pushed_(connection_->mode >= Mode::kPush),
      matched_(connection_->mode == Mode::kMatchedPush),
      lease_flags_(lease_flags | (pushed_ ? uint64_t(LeaseRequest::kPushed) : 0)),
      plan_(transports, end_->running->destination, std::move(destinations),
            {.host = connection_->host_access,
             .gpu = lease_flags & LeaseRequest::kStageGpu ? Access::kNone : connection_->gpu_access,
             .chunk_size = connection_->chunk_size,
             .shortest_run = pushed_ ? SIZE_MAX : connection_->shortest_run,
             .counted = importer && !(lease_flags & LeaseRequest::kTrial)}) {}

void ChunkReader::take_lease(uint64_t offer, std::string_view detail) {
  const auto grant = importer_->grants_.find(offer);
  const bool fits = grant != importer_->grants_.end() && grant->second.connection == end_->number &&
                    (lease_flags_ & LeaseRequest::kWhole) && !pushed_;
  if (fits && add(std::move(grant->second.pieces))) {
    importer_->grants_.erase(grant);
    importer_->readers_.emplace(*(lease_ = {offer, kGrantedLease}), this);
    return;
  }
  importer_->decline_grant(offer);
  importer_->readers_.emplace(*(lease_ = {offer, ++importer_->last_lease_}), this);
  importer_->link->post(FrameType::kLease, offer, lease_->second,
                        std::string(bytes_of(LeaseRequest{end_->number, lease_flags_})) += detail);
}

bool ChunkReader::add(std::vector<RemotePieces> pieces) {
  size_t described = described_;
  for (RemotePieces& one : pieces) {
    if (one.descriptor.strided) {
      const auto layout = layouts_.find(described);
      if (layout == layouts_.end() || layout->second->size != one.descriptor.size) return false;
      one.layout = layout->second;
    }
    if ((described += one.descriptor.size) > plan_.size()) return false;
  }
  described_ = described;
  remote_.erase(remote_.begin(), remote_.begin() + std::exchange(next_remote_, 0));
  remote_.empty() ? void(remote_ = std::move(pieces))
                  : void(std::ranges::move(pieces, std::back_inserter(remote_)));
  if (lease_) wake();
  return true;
}

void ChunkReader::on_launched() {
  if (!batches_.empty()) batches_.back().owner_launched = true;
  wake();
}

void ChunkReader::on_released(std::string_view why_invalid) {
  require(released_, "a lease is confirmed before its release");
  confirmed_ = true;
  if (!why_invalid.empty() && !failure_) {
    failure_ = {Cause::kConnection, Error(ErrorCode::kOther, "at the peer, ", why_invalid), 0,
                plan_.size()};
    importer_->close(*end_);
  }
  wake();
}

void ChunkReader::stop() {
  if (stage_ >= Stage::kClosing) return;
  fail(Cause::kStopped, Error(ErrorCode::kCancelled, "the read was stopped"));
  drain();
}

bool ChunkReader::advance() {
  if (stage_ == Stage::kReading) {
    if (const auto error = error_of([&] { read(); })) {
      fail(Cause::kConnection, *error, batches_.empty() ? nullptr : &batches_.back());
    }
  }
  if (stage_ == Stage::kDraining && drain()) {
    release(false);
    stage_ = Stage::kClosing;
  }
  if (stage_ == Stage::kConfirming && !confirmed_ && !importer_->link->is_open()) {
    failure_ = {Cause::kAnotherRead, Error(ErrorCode::kPeerLost, "the link has ended")};
  }
  if (stage_ == Stage::kConfirming && (confirmed_ || failure_)) stage_ = Stage::kClosing;
  if (stage_ == Stage::kClosing) {
    unregister();
    if (plan_.close(task_)) stage_ = Stage::kEnded;
  }
  return stage_ == Stage::kEnded;
}

void ChunkReader::read() {
  if (end_->closed && !released_) {
    const bool by_owner = !end_->owner_failure.empty();
    return fail(by_owner ? Cause::kConnection : Cause::kAnotherRead,
                Error(ErrorCode::kOther,
                      by_owner ? end_->owner_failure : "another read has broken the connection"));
  }
  if (const auto error = error_of([&] { plan_.prepare(task_); })) {
    return fail(Cause::kDestination, *error);
  }
  size_t in_flight = 0;
  for (auto batch = batches_.begin(); batch != batches_.end();) {
    if (batch->stage == Batch::Stage::kMoving && batch->request->done()) {
      if (batch->request->error())
        return fail(Cause::kConnection, *batch->request->error(), &*batch);
      if (in_flight == 0) on_arrived(*batch);
    }
    if (batch->stage == Batch::Stage::kUnpacking && !batch->staged.copying()) {
      if (const auto error = batch->staged.error()) return fail(Cause::kDestination, *error);
      batch = batches_.erase(batch);
    } else {
      in_flight += (batch++)->stage != Batch::Stage::kUnpacking;
    }
  }
  // `window` batches may be in flight, and one more may be unpacking meanwhile.
  const size_t window = matched_ ? 1 : connection_->batches_in_flight;
  while (plan_.is_prepared() && (batches_.empty() || advance_to_moving(batches_.back())) &&
         next_remote_ < remote_.size() && in_flight < window && batches_.size() <= window) {
    batches_.emplace_back();
    ++in_flight;
  }
  if (stage_ != Stage::kReading) return;
  if (arrived_ < plan_.size()) return check_stall();
  const bool confirm = lease_ && lease_->second != kGrantedLease;
  release(confirm);
  if (batches_.empty()) stage_ = confirm ? Stage::kConfirming : Stage::kClosing;
}

bool ChunkReader::advance_to_moving(Batch& batch) {
  if (batch.stage == Batch::Stage::kBuilding && build(batch))
    batch.stage = Batch::Stage::kAttaching;
  if (batch.stage == Batch::Stage::kAttaching && attach(batch))
    batch.stage = Batch::Stage::kPosting;
  if (batch.stage == Batch::Stage::kPosting && post(batch)) batch.stage = Batch::Stage::kLaunching;
  if (batch.stage == Batch::Stage::kLaunching && launch(batch)) batch.stage = Batch::Stage::kMoving;
  return batch.stage >= Batch::Stage::kMoving;
}

bool ChunkReader::build(Batch& batch) {
  if (!plan_.claim_buffer(batch.staged, task_)) return false;
  batch.start = batch.end = plan_.position();
  while (next_remote_ < remote_.size() && batch.reads.size() < kMaxChunkPieces &&
         batch.end - batch.start < batch_size() && !batch.ends_staged_chunk) {
    const auto& [descriptor, key, ends_staged_chunk, layout] = remote_[next_remote_];
    const size_t limit =
        std::min(descriptor.size - piece_offset_, batch_size() - (batch.end - batch.start));
    const Run run =
        layout ? layout->run_at(piece_offset_, limit) : Run{int64_t(piece_offset_), limit};
    const auto local = plan_.next(run.size, batch.staged);
    if (!local) break;
    batch.reads.push_back(
        {local->registration, local->address, nullptr, descriptor.base + run.offset, local->size});
    if (connection_->mode == Mode::kReadByKey) batch.keys.push_back(key);
    batch.end += local->size;
    if ((piece_offset_ += local->size) < descriptor.size) continue;
    piece_offset_ = 0;
    batch.ends_staged_chunk = ends_staged_chunk;
    ++next_remote_;
  }
  if (batch.staged.size == 0) batch.staged.claim.reset();
  if (plan_.lost_memory()) fail(Cause::kDestination, into_moved());
  return !plan_.lost_memory();
}

bool ChunkReader::attach(Batch& batch) {
  if (is_running(batch.request) || scheduler_.now() < batch.next_attempt) return false;
  if (batch.request && batch.request->error()) throw *batch.request->error();
  std::vector<ImportedKeyPtr> missing;
  for (size_t i = 0; i < batch.keys.size(); ++i) {
    const ImportedKeyPtr& key = batch.keys[i];
    if (!key) throw Error(ErrorCode::kOther, "the peer has sent no key");
    key->is_attached ? void(batch.reads[i].remote = key->attached.get()) : missing.push_back(key);
  }
  if (missing.empty()) return true;
  // The last attempt ended with keys that could not be attached yet, so pause before the next.
  if (std::exchange(batch.request, nullptr)) {
    const Time now = scheduler_.now();
    batch.attaching_since = batch.attaching_since.value_or(now);
    scheduler_.wake_at(batch.next_attempt = now + 1ms + backoff_after(now - *batch.attaching_since),
                       task_);
    return false;
  }
  const ServicePtr& service = end_->running->transport().service;
  auto attach_all = [service, connection = connection_, keys = std::move(missing)] {
    for (const ImportedKeyPtr& key : keys) {
      if (key->is_attached) continue;
      std::shared_ptr<RemoteKey> attached = connection->attach(key->bytes);
      if (!attached) continue;
      key->attached = destroyed_on(service, std::move(attached));
      key->is_attached = true;
    }
  };
  batch.request = scheduler_.track(service->call(std::move(attach_all)), task_);
  return false;
}

bool ChunkReader::post(Batch& batch) {
  batch.request.reset();
  batch.posted_at = scheduler_.now();
  if (!pushed_) {
    batch.request = scheduler_.track(connection_->read(std::move(batch.reads)), task_);
    return true;
  }
  if (matched_ && end_->matched_push_in_flight) return end_->waiters.add(task_), false;
  end_->matched_push_in_flight = has_matched_push_ = matched_;
  batch.number = ++importer_->last_batch_;
  const std::string& process = importer_->link->transports.profile.process;
  if (matched_ && Peering::between(importer_->owner(task_)->process, process).launches_first) {
    ask_for_push(batch, true);
  } else if ((batch.launched = receive(batch).launched)) {
    scheduler_.track(batch.launched, task_);
  } else {
    ask_for_push(batch, false);
  }
  return true;
}

bool ChunkReader::launch(Batch& batch) {
  if (!batch.request && batch.owner_launched) receive(batch);
  if (batch.launched) {
    if (!batch.launched->done()) return false;
    if (batch.launched->error()) throw *batch.launched->error();
    ask_for_push(batch, false);
  }
  return batch.request != nullptr;
}

Connection::PostedPush ChunkReader::receive(Batch& batch) {
  std::vector<Span> spans;
  for (const Read& read : batch.reads) spans.push_back({read.to, read.size});
  const Connection::PostedPush transfer = connection_->receive(batch.number, std::move(spans));
  batch.request = scheduler_.track(transfer.ended, task_);
  return transfer;
}

void ChunkReader::ask_for_push(const Batch& batch, bool notify_launch) {
  std::vector<uint64_t> sizes;
  for (const Read& read : batch.reads) sizes.push_back(read.size);
  std::string body;
  Writer(body).put(PushRequest{batch.number, notify_launch}).array(sizes);
  importer_->link->post(FrameType::kPush, lease_->first, lease_->second,
                        body += connection_->address);
}

void ChunkReader::on_arrived(Batch& batch) {
  arrived_ = batch.end;
  const Duration took = scheduler_.now() - batch.posted_at;
  size_t& paced = end_->paced_batch_size;
  if (took > kPacedBatchTime) paced = std::max(paced / 2, kSmallestPacedBatch);
  if (took < kPacedBatchTime / 4) paced = std::max(paced, 2 * (batch.end - batch.start));
  if (std::exchange(has_matched_push_, false)) {
    end_->matched_push_in_flight = false;
    end_->waiters.wake_all(scheduler_);
  }
  if (batch.ends_staged_chunk && lease_ && arrived_ < plan_.size()) {
    importer_->link->post(FrameType::kChunkDone, lease_->first, lease_->second);
  }
  batch.stage = Batch::Stage::kUnpacking;
  plan_.copy(batch.staged, Direction::kUnpack, task_);
}

size_t ChunkReader::batch_size() const {
  const bool paced = !pushed_ && importer_ && importer_->link->properties.route == LinkRoute::kTcp;
  return std::min(connection_->batch_size, paced ? end_->paced_batch_size : SIZE_MAX);
}

uint64_t ChunkReader::moved() const {
  uint64_t moved = arrived_;
  for (const Batch& batch : batches_) {
    if (batch.stage == Batch::Stage::kMoving) moved += batch.request->moved;
  }
  return moved;
}

void ChunkReader::check_stall() {
  const auto moving = std::ranges::find(batches_, Batch::Stage::kMoving, &Batch::stage);
  const bool may_be_lost = connection_->mode == Mode::kLossyPush && moving != batches_.end();
  if (!stall_timeout_ && !may_be_lost) return void(round_.silent = 0);
  const Duration stall_timeout = stall_timeout_.value_or(kPushStallTimeout);
  if (round_.query) {
    if (!importer_->has_answered(round_.query, task_)) return;
    const uint64_t arrived = moved();
    round_ = {
        .due = {}, .arrived = arrived, .silent = arrived == round_.arrived ? round_.silent + 1 : 0};
    if (round_.silent == kStallRounds && !stall_timeout_) {
      throw Error(ErrorCode::kOther, "the peer answers, but what it has pushed does not arrive");
    }
    if (round_.silent == kStallRounds)
      throw Error(ErrorCode::kTimeout, "no end within ", stall_timeout / 1s, " s");
  }
  if (!round_.due)
    scheduler_.wake_at(*(round_.due = scheduler_.now() + stall_timeout / kStallRounds), task_);
  if (scheduler_.now() >= *round_.due)
    importer_->has_answered(round_.query = importer_->query(), task_);
}

void ChunkReader::fail(Cause cause, Error error, const Batch* batch) {
  if (!failure_) {
    const size_t start = batch && batch->end ? batch->start : arrived_;
    failure_ = {cause, std::move(error), start, std::max(batch ? batch->end : 0, start + 1)};
  }
  if (stage_ == Stage::kReading) stage_ = Stage::kDraining;
  if (importer_ && (cause == Cause::kConnection || has_matched_push_)) importer_->close(*end_);
}

// Cancels the batches' requests. Returns true if they have all ended.
bool ChunkReader::drain() {
  plan_.abandon();
  std::erase_if(batches_, [&](Batch& batch) {
    scheduler_.cancel(batch.request);
    batch.staged.cancel(scheduler_);
    return !is_running(batch.request) && !batch.staged.copying();
  });
  return batches_.empty();
}

void ChunkReader::release(bool confirm) {
  if (std::exchange(released_, true) || !lease_) return;
  importer_->link->post(FrameType::kRelease, lease_->first, lease_->second, confirm ? "?" : "");
}

void ChunkReader::unregister() {
  if (lease_) importer_->readers_.erase(*lease_);
  lease_.reset();
}

}  // namespace tx
