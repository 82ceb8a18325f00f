// Keeps a communicator's first batch apart from the other batches that this process launches first.
//
// Of the two ends of a batch, one launches first and the other only then (see Peering).
// But a first batch connects the ranks, and NCCL launches its kernels in either order. The peer's
// kernel may then wait for ours, whose launch waits for another of our kernels, which waits for a
// launch of the peer's. So a first batch holds this lock exclusively, and the others share it.
#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <optional>

#include "base/clock.h"

namespace tx::cuda {

// One batch's place in the process's queue. Thread-safe.
class LaunchLock {
 public:
  explicit LaunchLock(bool exclusive) {
    std::lock_guard lock(queue().mutex);
    ours_ = queue().entries.insert(queue().entries.end(), {exclusive, std::nullopt});
  }
  LaunchLock(const LaunchLock&) = delete;
  ~LaunchLock() {
    std::lock_guard lock(queue().mutex);
    queue().entries.erase(ours_);
  }

  bool try_lock() {
    std::lock_guard lock(queue().mutex);
    const Time now = Clock::now();
    for (auto earlier = queue().entries.begin(); earlier != ours_; ++earlier) {
      const bool expired = earlier->held_since && now - *earlier->held_since > kLongestHold;
      if ((earlier->exclusive || ours_->exclusive) && !expired) return false;
    }
    ours_->held_since = now;
    return true;
  }

 private:
  static constexpr Duration kLongestHold = 5s;  // or a stopped peer would hold up all the others

  struct Entry {
    bool exclusive;
    std::optional<Time> held_since;
  };
  struct Queue {
    std::mutex mutex;
    std::list<Entry> entries;
  };

  // Never destroyed: a communicator's thread may outlast main.
  static Queue& queue() {
    static Queue& queue = *std::make_unique<Queue>().release();
    return queue;
  }

  std::list<Entry>::iterator ours_;
};

}  // namespace tx::cuda
