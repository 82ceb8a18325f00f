// An endpoint's recent events, for its log and for the text of its errors, and each peer's
// counters. Every list is bounded and drops its oldest entry. Nothing here holds a secret. Used
// under the engine's lock.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>

#include "base/clock.h"
#include "protocol/counters.h"

namespace tx {

struct Event {
  // The first two are Python's logging levels. The third is also given to warnings.warn().
  enum Level { kInfo = 20, kWarning = 30, kUserWarning };

  Level level;
  std::string text;
  Time when = Clock::now();
};

// Each peer keeps its own last events, so that a flood from other peers cannot push them out.
struct PeerHistory {
  std::string name;
  Counters counters = {};
  size_t links = 0;
  std::optional<LinkRoute> route = {};  // the route of its latest link
  std::deque<Event> events = {};
  // The log has said that partition_timeout has no effect for this peer.
  bool warned_of_no_detection = false;
};
using PeerHistoryPtr = std::shared_ptr<PeerHistory>;

class EventLog {
 public:
  // A history is kept as long as anything refers to it, and a while longer.
  PeerHistoryPtr history_of(const std::string& name);
  std::vector<PeerHistory> histories() const;
  void trim();

  // Records an event, unless it repeats a recent one, and returns whether it did. A null history
  // stands for a connection that was never authenticated.
  bool note(PeerHistory* history, Event event);
  bool has_new_events() const { return !new_events_.empty(); }
  std::vector<Event> take_new_events();

  // Returns the lines to add to an error about one peer or, if `history` is null, about any peer. A
  // receive that times out may have been waiting for a peer whose connection was refused, so it
  // asks for the refusals too.
  std::string recent_events(const PeerHistory* history, bool with_refusals,
                            std::string_view error) const;

 private:
  std::map<std::string, PeerHistoryPtr> histories_;
  std::deque<Event> refusals_, warnings_;  // the warnings are those of all peers
  std::deque<Event> new_events_;
  size_t missed_ = 0;  // new events that were dropped before they were taken
};

}  // namespace tx
