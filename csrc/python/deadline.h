// Converts Python's timeout arguments to deadlines, and waits in a way that signals can interrupt.
//
// Used under the GIL.
#pragma once

#include <algorithm>
#include <concepts>
#include <optional>

#include "base/clock.h"
#include "python/interpreter.h"

namespace tx {

// Converts seconds. None means no limit. Throws for a negative number, or for a non-number.
std::optional<Duration> duration_of(nb::handle timeout);

class Deadline {
 public:
  Deadline(Time at) : at_(at) {}
  // A number or None in `timeout` limits the whole call. Ellipsis selects `endpoint_timeout`, which
  // restarts at each note_progress().
  explicit Deadline(nb::handle timeout, std::optional<Duration> endpoint_timeout = {});

  Time at() const { return at_; }
  void note_progress(Time when) {
    if (renewal_) at_ = std::max(at_, when + *renewal_);
  }
  void allow_at_least(Duration time) { at_ = std::max(at_, Clock::now() + time); }

 private:
  Time at_;
  std::optional<Duration> renewal_;
};

// Runs Python's handlers for any pending signals, and throws what they raise.
void check_signals();

// Calls `wait(until)` without the GIL until it returns true, or the deadline passes, and runs
// signal handlers in between. Returns the last result. `wait` may move the deadline.
bool wait_interruptibly(const Deadline& deadline, std::predicate<Time> auto wait) {
  // A signal usually ends a sleep at once, but not if it was delivered to another thread.
  constexpr Duration kSignalInterval = 100ms;
  while (true) {
    Time looked_at;
    {
      WithoutGil released;
      if (wait(std::min(deadline.at(), Clock::now() + kSignalInterval))) return true;
      looked_at = Clock::now();  // progress may go on while this thread waits for the GIL
    }
    check_signals();
    if (looked_at >= deadline.at()) return false;
  }
}

}  // namespace tx
