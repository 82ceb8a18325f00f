// Flow control: keeps what an endpoint holds for future receives within its `recv_budget`.
//
// Heads are limited by the credit that their senders get back (see wire.h). Unmatched offers are
// limited by when they are pulled. Pulling an offer early unblocks its sender, but costs memory and
// a second copy, so each offer first gets a grace period in which its receive may be posted.
//
// No I/O, and the time is passed in. Used under the engine's lock.
#pragma once

#include <map>

#include "protocol/matcher.h"

namespace tx {

class Budget {
 public:
  Budget(uint64_t limit, const Matcher& matcher) : limit_(limit), matcher_(matcher) {}

  uint64_t held() const { return held_; }
  // Sets the bytes that a message counts for: its head and, if asked, its offered tensors.
  void charge(Incoming& message, bool with_blocks);
  void discharge(Incoming& message);

  // Credit.
  void open(ReceiveState& link);
  void close(ReceiveState& link);
  void on_head(ReceiveState& link, std::string_view tag, size_t size);
  void on_starved(ReceiveState& link);
  // Sends a Want for the tag to a starved peer, if a receive is waiting for it. A null peer stands
  // for every sender.
  void send_wants(std::string_view tag, const Peer* peer);

  // Early pulls.
  bool fits(const Incoming& offer) const;
  void schedule(const IncomingPtr& offer, Time now);
  void unschedule(Incoming& offer);
  // Records that the application is receiving offers. It will probably receive the unmatched ones
  // soon, so they are pulled later.
  void note_activity(Time now) { last_activity_ = now; }
  // Returns an offer to pull now, or null.
  IncomingPtr next_due(Time now, Blocked blocked);
  Time next_timer(Blocked blocked) const;

 private:
  void replenish(ReceiveState& link);
  void want(ReceiveState& link, std::string_view tag);
  void want_all(ReceiveState& link);
  void renew_wants(ReceiveState& link);
  std::pair<IncomingPtr, Time> earliest(Blocked blocked) const;
  uint64_t window() const;

  const uint64_t limit_;
  const Matcher& matcher_;
  uint64_t held_ = 0;
  std::set<ReceiveState*> starved_;
  // The links that get a Want for each new receive. A sender may starve once in every few messages,
  // so its link stays here until those Wants have cost as much as sending all of them afresh would.
  std::set<std::pair<const Peer*, ReceiveState*>> want_targets_;
  std::map<std::pair<Time, uint64_t>, IncomingPtr> by_due_;  // the unmatched offers
  std::map<std::pair<uint64_t, uint64_t>, IncomingPtr> by_size_;
  // The unmatched offers of GPU tensors whose senders are blocked, by arrival.
  std::map<uint64_t, IncomingPtr> blocking_;
  Time last_activity_;
};

}  // namespace tx
