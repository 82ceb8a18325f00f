#include "protocol/importer.h"

#include "protocol/chunk_reader.h"
#include "protocol/route_selector.h"

namespace tx {
namespace {

constexpr size_t kMaxImportedKeys = 1 << 20;   // more than an owner's caches hold
constexpr size_t kMaxGrantedPieces = 1 << 22;  // more than a value has tensors

}  // namespace

Importer::Importer(ControlLinkPtr link, bool& reads_by_backend)
    : link(std::move(link)),
      reads_by_backend_(&reads_by_backend),
      routes_(std::make_unique<RouteSelector>(*this)) {}

Importer::~Importer() = default;

void Importer::handle(const Frame& frame, std::string_view body, size_t open_offers) {
  const LeaseId id{frame.id, frame.arg};
  if (frame.type == FrameType::kProfile) {
    require(frame.id == answers_ + 1 && frame.id <= queries_, "an answer out of turn");
    owner_ = Profile::decode(body);
    ++answers_;
    waiting_for_answers_.wake_all(link->transports.scheduler);
  } else if (frame.type == FrameType::kChunk) {
    on_chunk(id, body, open_offers);
  } else if (frame.type == FrameType::kLaunched || frame.type == FrameType::kReleased) {
    if (auto found = readers_.find(id); found != readers_.end()) {
      frame.type == FrameType::kLaunched ? found->second->on_launched()
                                         : found->second->on_released(body);
    }
  } else if (auto found = ends_.find(frame.id); found != ends_.end()) {
    on_end_frame(*ReaderEndPtr(found->second), frame, body);
  }
}

void Importer::on_end_frame(ReaderEnd& end, const Frame& frame, std::string_view body) {
  if (frame.type == FrameType::kOpened) {
    require(!end.answer, "a connection is opened twice");
    end.answer = OpenAnswer::decode(body);
    return end.waiters.wake_all(link->transports.scheduler);
  }
  require(end.answer.has_value(), "a connection is used before it is open");
  if (frame.type == FrameType::kKey) {
    require(frame.arg != 0 && end.keys.size() < kMaxImportedKeys, "a key out of turn");
    (end.keys[frame.arg] = std::make_shared<ImportedKey>())->bytes = body;
  } else if (frame.type == FrameType::kRevoke) {
    end.keys.erase(frame.arg);
  } else {
    end.owner_failure = concat("at the peer, ", body);
    close(end);
  }
}

void Importer::on_chunk(LeaseId id, std::string_view body, size_t open_offers) {
  Reader in(body);
  const auto [connection, flags] = in.get<ChunkHeader>();
  if (flags & ChunkHeader::kGrant) {
    // A grant comes just before its offer's head.
    require(id.second == kGrantedLease && !readers_.contains(id) && grants_.size() <= open_offers &&
                grants_.emplace(id.first, Grant{connection}).second,
            "a grant out of turn");
  }
  const auto end = ends_.find(connection);
  if (end == ends_.end()) return;

  std::vector<RemotePieces> pieces;
  for (Descriptor& descriptor : decode_descriptors(in)) {
    const auto key = end->second->keys.find(descriptor.key);
    require(descriptor.key == 0 || key != end->second->keys.end(), "a chunk has an unknown key");
    pieces.push_back({std::move(descriptor), descriptor.key ? key->second : nullptr});
  }
  if (pieces.empty()) return;
  pieces.back().ends_staged_chunk = flags & ChunkHeader::kStaged;

  if (auto reader = readers_.find(id); reader != readers_.end()) {
    require(reader->second->uses(*end->second) && reader->second->add(std::move(pieces)),
            "a chunk does not fit its lease");
  } else if (auto grant = grants_.find(id.first);
             grant != grants_.end() && id.second == kGrantedLease) {
    auto& granted = grant->second.pieces;
    require(grant->second.connection == connection && granted.size() < kMaxGrantedPieces,
            "a chunk does not fit its grant");
    std::ranges::move(pieces, std::back_inserter(granted));
  }
}

void Importer::decline_grant(uint64_t offer) {
  if (grants_.erase(offer)) link->post(FrameType::kRelease, offer, kGrantedLease);
}

void Importer::on_link_closed() {
  reads_by_backend_ = nullptr;
  grants_.clear();
  while (!ends_.empty()) close(*ReaderEndPtr(ends_.begin()->second));
  waiting_for_answers_.wake_all(link->transports.scheduler);
  routes_->on_link_closed();
}

uint64_t Importer::query() {
  link->post(FrameType::kQuery, queries_ + 1);
  return ++queries_;
}

bool Importer::has_answered(uint64_t query, Task& task) {
  if (answers_ < query) waiting_for_answers_.add(task);
  return answers_ >= query;
}

const Profile* Importer::owner(Task& task) {
  if (queries_ == 0) query();
  return has_answered(1, task) ? &*owner_ : nullptr;
}

ReaderEndPtr Importer::open(RunningTransportPtr running, const OpenRequest& request) {
  auto end = std::make_shared<ReaderEnd>();
  end->number = ++last_end_;
  end->running = std::move(running);
  ends_.emplace(end->number, end);
  link->post(FrameType::kOpen, end->number, 0, request.encode());
  return end;
}

void Importer::close(ReaderEnd& end) {
  if (std::exchange(end.closed, true)) return;
  end.keys.clear();
  if (!end.connection.opening()) end.connection.disconnect();
  end.waiters.wake_all(link->transports.scheduler);
  for (const auto& [id, reader] : readers_) {
    if (reader->uses(end)) reader->wake();
  }
  link->post(FrameType::kClose, end.number);
  ends_.erase(end.number);
}

void Importer::use_link() {
  if (reads_by_backend_ && std::exchange(*reads_by_backend_, false))
    link->post(FrameType::kUseLink);
}

}  // namespace tx
