#include "core/budget.h"

namespace tx {
namespace {

constexpr Duration kShortestGrace = 1ms, kLongestGrace = 1s;
// Pulling a GPU's tensors early costs two copies over PCIe, each far slower than the one it spares.
constexpr Duration kShortestGpuGrace = 500ms;
constexpr Duration kLongestPostponement = 2s;
constexpr size_t kStaleWants = 16;  // that are not worth a frame to drop

// A few times what pulling it twice would cost.
Duration grace_for(const Incoming& offer) {
  return std::min(kShortestGrace + 2ns * int64_t(offer.offered_size), kLongestGrace);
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

void Budget::open(Inflow& inflow) { inflow.framer.post(FrameType::kCredit, 0, window()); }

void Budget::close(Inflow& inflow) {
  starved_.erase(&inflow);
  solicited_.erase({inflow.peer.get(), &inflow});
}

void Budget::on_head(Inflow& inflow, std::string_view tag, size_t size) {
  inflow.owed += cost_of_head(size);
  if (auto found = inflow.wanted.find(tag); found != inflow.wanted.end()) {
    inflow.wanted.erase(found);
  }
  if (inflow.starved || inflow.owed >= window() / 4) replenish(inflow);
}

void Budget::on_starved(Inflow& inflow) {
  if (held_ <= limit_) return replenish(inflow);  // with none owed, the credit is on its way
  inflow.starved = true;
  inflow.solicited_while_fed = 0;
  starved_.insert(&inflow);
  if (solicited_.emplace(inflow.peer.get(), &inflow).second) want_all(inflow);
}

void Budget::replenish(Inflow& inflow) {
  if (held_ > limit_) return;
  if (inflow.owed > 0) inflow.framer.post(FrameType::kCredit, 0, std::exchange(inflow.owed, 0));
  inflow.starved = false;
  starved_.erase(&inflow);
}

void Budget::solicit(std::string_view tag, const Peer* peer) {
  auto next = solicited_.lower_bound({peer, nullptr});
  while (next != solicited_.end() && (!peer || next->first == peer)) {
    Inflow& inflow = *(next++)->second;
    const size_t most = 2 * mailbox_.receive_count() + kStaleWants;
    inflow.solicited_while_fed += !inflow.starved;
    const bool is_stale = inflow.solicited_while_fed > most || inflow.wanted.size() > most;
    is_stale ? renew_wants(inflow) : want(inflow, tag);
  }
}

void Budget::want(Inflow& inflow, std::string_view tag) {
  const Peer* peer = inflow.peer.get();
  if (mailbox_.receiver(tag, peer) && !mailbox_.first(tag, peer) &&
      inflow.wanted.emplace(tag).second) {
    inflow.framer.post(FrameType::kWant, 0, 0, tag);
  }
}

void Budget::want_all(Inflow& inflow) {
  for (const Peer* source : std::array<const Peer*, 2>{nullptr, inflow.peer.get()}) {
    for (const TransferPtr& receive : mailbox_.receives_naming(source)) want(inflow, receive->tag);
  }
}

// Drops the Wants of receives that have ended.
void Budget::renew_wants(Inflow& inflow) {
  inflow.framer.post(FrameType::kCredit, 1, 0);
  inflow.wanted.clear();
  inflow.starved ? want_all(inflow) : void(solicited_.erase({inflow.peer.get(), &inflow}));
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

// The next offer to pull, and when. If the one that is due first does not fit, the smallest may.
std::pair<IncomingPtr, Time> Budget::earliest(Blocked blocked) const {
  if (by_due_.empty()) return {nullptr, kNever};
  const IncomingPtr& first = by_due_.begin()->second;
  const IncomingPtr& offer = fits(*first) ? first : by_size_.begin()->second;
  if (!fits(*offer)) return {nullptr, kNever};
  if (blocked == Blocked::kOnSend) return {offer, offer->arrived_at + kShortestGrace};
  Time postponed =
      std::min(last_activity_ + grace_for(*offer), offer->arrived_at + kLongestPostponement);
  const Time due = std::max(offer->due, postponed);
  // This side may be waiting for a later message of a sender that waits for this one.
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
