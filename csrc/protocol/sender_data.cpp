// The part of the Sender that cuts pulled tensors, and pushed batches, into Data frames.
#include "protocol/data_connections.h"
#include "protocol/sender.h"

namespace tx {

void Sender::Turns::add(OutgoingPtr stream) {
  const uint64_t lane = stream->transfer    ? std::hash<std::string>()(stream->transfer->tag)
                        : stream->push      ? 0
                        : stream->watermark ? ~stream->publication
                                            : stream->id;
  lanes_[lane].push_back(std::move(stream));
}

Sender::OutgoingPtr Sender::Turns::next() {
  while (!lanes_.empty()) {
    auto lane = lanes_.upper_bound(last_lane_);
    if (lane == lanes_.end()) lane = lanes_.begin();
    auto& [number, streams] = *lane;
    for (; !streams.empty(); streams.pop_front()) {
      const Outgoing& first = *streams.front();
      if (first.stage != Stage::kStreaming || first.started_bytes == first.bytes->size()) continue;
      last_lane_ = number;
      return streams.front();
    }
    lanes_.erase(lane);
  }
  return nullptr;
}

void Sender::push(uint64_t id, std::vector<Region> regions, RequestPtr request) {
  require(!pushes_.contains(id), "a repeated push");
  auto push = std::make_shared<Outgoing>(Outgoing{.id = id, .transfer = nullptr, .push = request});
  stream(pushes_[id] = push, std::move(regions));
  mark_dirty();
}

void Sender::cancel_push(uint64_t id) {
  if (auto push = pushes_.extract(id)) {
    push.mapped()->bytes->abandon();
    push.mapped()->stage = Stage::kEnded;
  }
}

void Sender::stream(const OutgoingPtr& outgoing, std::vector<Region> regions) {
  outgoing->stage = Stage::kStreaming;
  outgoing->bytes = std::make_shared<RegionStream>(std::move(regions));
  const size_t size = outgoing->bytes->size();
  if (size == 0) return on_streamed(outgoing);
  outgoing->zero_copy = outgoing->eager || should_use_zero_copy(size);
  (!outgoing->eager && should_spread(size) ? spread_ : on_link_).add(outgoing);
  if (outgoing->zero_copy && data_connections) data_connections->on_stream_started();
}

bool Sender::should_use_zero_copy(uint64_t size) const {
  return route_ == LinkRoute::kTcp && size >= smallest_zero_copy;
}

// A Commit on the link could overtake spread Data. So only a stream whose receiver confirms it with
// a second Pull is spread.
bool Sender::should_spread(uint64_t size) const {
  return data_connections && should_use_zero_copy(size) &&
         data_connections->is_worthwhile_for(size);
}

bool Sender::start_data() {
  current_ = on_link_.next();
  if (!current_ && data_connections && data_connections->falls_back_to_link())
    current_ = spread_.next();
  if (current_) start_data_frame(framer_, *current_, kMaxBody);
  return current_ != nullptr;
}

Sender::OutgoingPtr Sender::start_spread_frame(Framer& framer, size_t connections) {
  OutgoingPtr outgoing = spread_.next();
  if (!outgoing) return nullptr;
  // Near the end of the stream the frames shrink, so that the connections finish together.
  const size_t share = (outgoing->bytes->size() - outgoing->started_bytes) / connections;
  start_data_frame(framer, *outgoing,
                   std::clamp(std::bit_floor(share), smallest_zero_copy / 4, kMaxBody));
  return outgoing;
}

void Sender::start_data_frame(Framer& framer, Outgoing& outgoing, size_t most) {
  const size_t size = std::min(outgoing.bytes->size() - outgoing.started_bytes, most);
  const uint16_t flags = (outgoing.zero_copy ? kZeroCopy : 0) | (outgoing.push ? kPushed : 0);
  framer.start({FrameType::kData, flags, uint32_t(size), outgoing.id, outgoing.attempt,
                outgoing.started_bytes},
               outgoing.bytes);
  outgoing.started_bytes += size;
}

// Every byte has been written.
void Sender::on_streamed(const OutgoingPtr& outgoing) {
  outgoing->bytes->abandon();  // this lets go of the tensors
  if (outgoing->push) {
    outgoing->stage = Stage::kEnded;
    pushes_.erase(outgoing->id);
    outgoing->push->finish();
  } else if (!outgoing->message.intact()) {
    withdraw(outgoing, Withdrawal::kMoved);
  } else if (outgoing->zero_copy) {
    outgoing->stage = Stage::kSpliced;
  } else {
    outgoing->stage = Stage::kCommitted;
    outgoing->committed_at = transfers_.now;
    framer_.post(FrameType::kCommit, outgoing->id, outgoing->attempt);
  }
}

}  // namespace tx
