// A process-wide reader-writer lock that keeps an NCCL communicator's first batch from deadlocking
// with other batches.
//
// Of the two ends of a batch, one launches first and the other only afterwards (see Peering in
// transport/transport.h). The end that launches first takes this lock. A communicator's first batch
// also connects the ranks, and NCCL launches its two kernels in either order. That allows a cycle:
// the peer's kernel waits for this process's kernel, whose launch waits for another kernel of this
// process, which waits for a launch by the peer. So a communicator's first batch holds the lock
// exclusively, and all other batches share it. Thread-safe.
#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <optional>

#include "base/clock.h"

namespace tx::cuda {

// One batch's place in the lock's FIFO queue. Poll try_lock() to acquire, and destroy to release.
class LaunchLock {
 public:
  explicit LaunchLock(bool exclusive) {
    std::lock_guard lock(queue().mutex);
    entry_ = queue().entries.insert(queue().entries.end(), {exclusive, std::nullopt});
  }
  LaunchLock(const LaunchLock&) = delete;
  ~LaunchLock() {
    std::lock_guard lock(queue().mutex);
    queue().entries.erase(entry_);
  }

  bool try_lock() {
    std::lock_guard lock(queue().mutex);
    const Time now = Clock::now();
    for (auto earlier = queue().entries.begin(); earlier != entry_; ++earlier) {
      const bool expired = earlier->held_since && now - *earlier->held_since > kLongestHold;
      if ((earlier->exclusive || entry_->exclusive) && !expired) return false;
    }
    entry_->held_since = now;
    return true;
  }

 private:
  // A holder is ignored after this long, or one stopped peer would block all the other batches.
  static constexpr Duration kLongestHold = 5s;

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

  std::list<Entry>::iterator entry_;
};

}  // namespace tx::cuda
