// How much an endpoint holds for receives that have not come yet, and when it takes more.
// No I/O, and the time is passed in. Used under the engine's lock.
//
// Two things are rationed. Heads, by the credit that senders get back. And offers that stay
// unmatched: pulling one early frees its sender, but costs memory and a second copy, so each is
// given time for its receive to arrive.
#pragma once

#include <map>

#include "protocol/matcher.h"

namespace tx {

class Budget {
 public:
  Budget(uint64_t limit, const Matcher& matcher) : limit_(limit), matcher_(matcher) {}

  uint64_t held() const { return held_; }
  // Sets what a message counts for: its head, and its blocks if they exist.
  void charge(Incoming& message, bool with_blocks);
  void discharge(Incoming& message);

  void open(ReceiveState& link);
  void close(ReceiveState& link);
  void on_head(ReceiveState& link, std::string_view tag, size_t size);
  void on_starved(ReceiveState& link);
  // Lets a starved sender through for a tag, if a receive is waiting for it. A null peer stands for
  // every sender.
  void send_wants(std::string_view tag, const Peer* peer);

  bool fits(const Incoming& offer) const;
  void schedule(const IncomingPtr& offer, Time now);
  void unschedule(Incoming& offer);
  // The application is busy receiving offers, and will probably get to the others.
  void note_activity(Time now) { last_activity_ = now; }
  // An offer to pull now, or null.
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
  // The senders that are told of each wanted tag. A sender may starve once for every few messages,
  // so it stays here until that has cost as much as to tell it of all the tags afresh.
  std::set<std::pair<const Peer*, ReceiveState*>> want_targets_;
  std::map<std::pair<Time, uint64_t>, IncomingPtr> by_due_;  // the unmatched offers
  std::map<std::pair<uint64_t, uint64_t>, IncomingPtr> by_size_;
  // Those from GPUs whose senders are blocked, by arrival.
  std::map<uint64_t, IncomingPtr> blocking_;
  Time last_activity_;
};

}  // namespace tx
