#include "protocol/event_log.h"

#include <algorithm>
#include <iomanip>

namespace tx {
namespace {

constexpr size_t kEventsInError = 4, kMostNewEvents = 1024, kLongestEvent = 2 * KiB;
constexpr size_t kFormerPeers = 64;
constexpr Duration kRepeatInterval = 1s;  // so that a retry loop does not flood the log

// Returns whether it had to drop the oldest event.
bool append(std::deque<Event>& events, const Event& event, size_t most) {
  events.push_back(event);
  if (events.size() <= most) return false;
  events.pop_front();
  return true;
}

}  // namespace

PeerHistoryPtr EventLog::history_of(const std::string& name) {
  if (auto found = histories_.find(name); found != histories_.end()) return found->second;
  return histories_.emplace(name, std::make_shared<PeerHistory>(PeerHistory{name})).first->second;
}

std::vector<PeerHistory> EventLog::histories() const {
  std::vector<PeerHistory> copies;
  for (const auto& [name, history] : histories_) {
    copies.push_back({name, history->counters, history->links, history->route});
  }
  return copies;
}

void EventLog::trim() {
  std::vector<std::pair<Time, const std::string*>> former;
  for (const auto& [name, history] : histories_) {
    const Time last = history->events.empty() ? Time() : history->events.back().when;
    if (history.use_count() == 1) former.emplace_back(last, &name);
  }
  if (former.size() <= kFormerPeers) return;
  std::ranges::sort(former);
  former.resize(former.size() - kFormerPeers);
  for (const auto& [last, name] : former) histories_.erase(histories_.find(*name));
}

bool EventLog::note(PeerHistory* history, Event event) {
  std::deque<Event>& own = history ? history->events : refusals_;
  event.text.resize(std::min(event.text.size(), kLongestEvent));
  // The text may quote an unauthenticated peer, which must not be able to forge lines of the log.
  std::ranges::replace_if(event.text, [](unsigned char c) { return c < ' '; }, ' ');
  if (std::ranges::any_of(own, [&](const Event& earlier) {
        return earlier.text == event.text && event.when - earlier.when < kRepeatInterval;
      })) {
    return false;
  }
  append(own, event, kEventsInError);
  if (history && event.level >= Event::kWarning) append(warnings_, event, kEventsInError);
  missed_ += append(new_events_, event, kMostNewEvents);
  return true;
}

std::vector<Event> EventLog::take_new_events() {
  std::vector<Event> events;
  if (missed_)
    events.push_back({Event::kWarning, concat(missed_, " events were dropped unlogged.")});
  events.insert(events.end(), new_events_.begin(), new_events_.end());
  new_events_.clear();
  missed_ = 0;
  return events;
}

std::string EventLog::recent_events(const PeerHistory* history, bool with_refusals,
                                    std::string_view error) const {
  std::multimap<Time, std::string_view> relevant;
  auto add = [&](const std::deque<Event>& events) {
    for (const Event& event : events) {
      if (error.find(event.text) == error.npos) relevant.emplace(event.when, event.text);
    }
  };
  add(history ? history->events : warnings_);
  if (with_refusals) add(refusals_);

  std::string lines;
  for (const auto& [when, text] : relevant) {
    const double age = std::chrono::duration<double>(Clock::now() - when).count();
    lines += concat("\n  ", std::fixed, std::setprecision(1), age, " s ago: ", text);
  }
  return lines;
}

}  // namespace tx
