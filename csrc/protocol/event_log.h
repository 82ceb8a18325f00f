// What has happened to an endpoint lately: for its log, its errors and its counters by peer.
// Every list is bounded and drops its oldest entry. Nothing here holds a secret.
// Used under the engine's lock.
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

// One peer's. It has its own events, so that no flood of others' can push them out.
struct PeerHistory {
  std::string name;
  Counters counters = {};
  size_t links = 0;
  std::optional<Route> route = {};  // of its latest link
  std::deque<Event> events = {};
  bool warned_of_no_detection =
      false;  // the log has said that partition_timeout has no effect for it
};
using PeerHistoryPtr = std::shared_ptr<PeerHistory>;

class EventLog {
 public:
  // A history is kept as long as anything refers to it, and a while longer.
  PeerHistoryPtr history_of(const std::string& name);
  std::vector<PeerHistory> histories() const;
  void trim();

  // Returns whether the log has news. A null history stands for a stranger.
  bool note(PeerHistory* history, Event event);
  bool has_new_events() const { return !new_events_.empty(); }
  std::vector<Event> take_new_events();

  // The lines to add to an error about one peer, or with null about anyone. A receive may have been
  // waiting for somebody who was turned away, so it asks for `strangers` too.
  std::string recent_events(const PeerHistory* history, bool strangers,
                            std::string_view error) const;

 private:
  std::map<std::string, PeerHistoryPtr> histories_;
  std::deque<Event> refusals_, warnings_;  // the warnings are of all peers
  std::deque<Event> new_events_;
  size_t missed_ = 0;  // news that nobody took in time
};

}  // namespace tx
