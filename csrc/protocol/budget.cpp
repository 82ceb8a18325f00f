#include "protocol/budget.h"

namespace tx {
namespace {

constexpr Duration kShortestGrace = 1ms, kLongestGrace = 1s;
// Pulling GPU tensors early costs two copies over PCIe, each far slower than one between GPUs.
constexpr Duration kShortestGpuGrace = 500ms;
constexpr Duration kLongestPostponement = 2s;
constexpr size_t kStaleWants = 16;  // this many are not worth a frame to cancel them

// The grace period is a few times what the second copy would cost.
Duration grace_for(const Incoming& offer) {
  return std::min(kShortestGrace + 2ns * int64_t(offer.offered_size - offer.shareable_size),
                  kLongestGrace);
}

}  // namespace

uint64_t Budget::window() const { return std::clamp<uint64_t>(limit_ / 4, 16 * KiB, 1 * MiB); }

void Budget::charge(Incoming& message, bool with_blocks) {
  if (message.fetched) return;
  held_ -= message.charge;
  held_ += message.charge =
      cost_of_head(message.head_size()) + (with_blocks ? message.offered_size : 0);
}

void Budget::discharge(Incoming& message) {
  held_ -= std::exchange(message.charge, 0);
  if (held_ > limit_) return;
  for (auto next = starved_.begin(); next != starved_.end();) replenish(**next++);
}

void Budget::open(ReceiveState& link) { link.framer.post(FrameType::kCredit, 0, window()); }

void Budget::close(ReceiveState& link) {
  starved_.erase(&link);
  want_targets_.erase({link.peer.get(), &link});
}

void Budget::on_head(ReceiveState& link, std::string_view tag, size_t size) {
  link.owed += cost_of_head(size);
  remove_answered_wants(link.wanted, tag);
  if (link.starved || link.owed >= window() / 4) replenish(link);
}

void Budget::on_starved(ReceiveState& link) {
  if (held_ <= limit_) return replenish(link);  // if none is owed, credit is on its way
  link.starved = true;
  link.wants_while_not_starved = 0;
  starved_.insert(&link);
  if (want_targets_.emplace(link.peer.get(), &link).second) want_all(link);
}

void Budget::replenish(ReceiveState& link) {
  if (held_ > limit_) return;
  if (link.owed > 0) link.framer.post(FrameType::kCredit, 0, std::exchange(link.owed, 0));
  link.starved = false;
  starved_.erase(&link);
}

void Budget::send_wants(std::string_view tag, const Peer* peer) {
  auto next = want_targets_.lower_bound({peer, nullptr});
  while (next != want_targets_.end() && (!peer || next->first == peer)) {
    ReceiveState& link = *(next++)->second;
    const size_t most = 2 * matcher_.receive_count() + kStaleWants;
    link.wants_while_not_starved += !link.starved;
    const bool is_stale = link.wants_while_not_starved > most || link.wanted.size() > most;
    is_stale ? renew_wants(link) : want(link, tag);
  }
}

void Budget::want(ReceiveState& link, std::string_view tag) {
  const Peer* peer = link.peer.get();
  if (matcher_.receive_for(tag, peer) && !matcher_.first(tag, peer) &&
      link.wanted.emplace(tag).second) {
    link.framer.post(FrameType::kWant, 0, 0, tag);
  }
}

void Budget::want_all(ReceiveState& link) {
  for (const Peer* source : std::array<const Peer*, 2>{nullptr, link.peer.get()}) {
    for (const TransferPtr& receive : matcher_.receives_naming(source)) want(link, receive->tag);
  }
}

// Cancels every Want, to drop those whose receives have ended, and sends the others again.
void Budget::renew_wants(ReceiveState& link) {
  link.framer.post(FrameType::kCredit, 1, 0);
  link.wanted.clear();
  link.starved ? want_all(link) : void(want_targets_.erase({link.peer.get(), &link}));
}

bool Budget::fits(const Incoming& offer) const {
  return held_ - offer.charge + offer.size <= limit_;
}

void Budget::schedule(const IncomingPtr& offer, Time now) {
  offer->arrived_at = now;
  offer->due =
      now + std::max<Duration>(grace_for(*offer), offer->from_gpu ? kShortestGpuGrace : 0s);
  if (offer->from_gpu && offer->sender_is_blocked) blocking_.emplace(offer->arrival, offer);
  by_due_.emplace(std::pair(offer->due, offer->arrival), offer);
  by_size_.emplace(std::pair(offer->offered_size, offer->arrival), offer);
}

void Budget::unschedule(Incoming& offer) {
  if (offer.due == kNever) return;
  by_due_.erase({std::exchange(offer.due, kNever), offer.arrival});
  blocking_.erase(offer.arrival);
  by_size_.erase({offer.offered_size, offer.arrival});
}

// Returns the next offer to pull, and when. If the offer that is due first does not fit the budget,
// the smallest one is tried.
std::pair<IncomingPtr, Time> Budget::earliest(Blocked blocked) const {
  if (by_due_.empty()) return {nullptr, kNever};
  const IncomingPtr& first = by_due_.begin()->second;
  const IncomingPtr& offer = fits(*first) ? first : by_size_.begin()->second;
  if (!fits(*offer)) return {nullptr, kNever};
  if (blocked == Blocked::kOnSend) return {offer, offer->arrived_at + kShortestGrace};
  Time postponed =
      std::min(last_activity_ + grace_for(*offer), offer->arrived_at + kLongestPostponement);
  const Time due = std::max(offer->due, postponed);
  // This endpoint may be blocked on a later message of a sender that is itself blocked on this
  // offer. The offer then gets only the grace period of host memory.
  if (blocked == Blocked::kOnReceive && !blocking_.empty() && fits(*blocking_.begin()->second)) {
    const IncomingPtr& other = blocking_.begin()->second;
    const Time sooner = std::max(other->arrived_at, last_activity_) + grace_for(*other);
    if (sooner < due) return {other, sooner};
  }
  return {offer, due};
}

IncomingPtr Budget::next_due(Time now, Blocked blocked) {
  auto [offer, when] = earliest(blocked);
  if (when > now) return nullptr;
  unschedule(*offer);
  return offer;
}

Time Budget::next_timer(Blocked blocked) const { return earliest(blocked).second; }

}  // namespace tx
