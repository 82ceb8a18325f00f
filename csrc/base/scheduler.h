// Runs an endpoint's state machines when something that they wait for has happened.
//
// Each state machine is a Task. In advance() it checks its own state, does what it can, and
// arranges its next wake-up: by a timer, a Request or a WaitList. A spurious wake-up is harmless. A
// task never calls another task's advance(), so none is re-entered. The scheduler reads no clock:
// its caller sets the time. Used under the engine's lock.
#pragma once

#include <map>
#include <unordered_map>

#include "base/request.h"

namespace tx {

class Task : public std::enable_shared_from_this<Task> {
 public:
  virtual ~Task() = default;

 private:
  friend class Scheduler;

  virtual void advance() = 0;

  bool ready_ = false;
};

class Scheduler {
 public:
  Time now() const { return now_; }
  void set_time(Time now) { now_ = now; }

  // Queues the task for run().
  void wake(Task& task);
  // A timer does not keep its task alive.
  void wake_at(Time when, Task& task) { timers_.emplace(when, task.weak_from_this()); }
  // Wakes the task when the request is done, and polls the request meanwhile if it is_polled().
  // Keeps both alive until then. Returns `request`.
  RequestPtr track(RequestPtr request, Task& task);
  // Cancels the request, and makes its next poll due at once. The request may be null or done.
  void cancel(const RequestPtr& request);

  // Advances the tasks that are due. False if there were none.
  bool run();
  // Polls the request that is due first, with `lock` released. False if no work was done.
  template <class Lock>
  bool progress(Lock& lock, Copier& copier);

  bool has_ready_tasks() const { return !ready_.empty() || !completions->empty(); }
  // Whether a request is due to be polled.
  bool is_polling() const { return !polled_.empty() && polled_.begin()->first <= now_; }
  // Whether a request is waiting to be finished by another thread, which may need a core.
  bool waits_for_threads() const { return !tracked_.empty(); }
  bool idle() const { return ready_.empty() && tracked_.empty() && polled_.empty() && !polling_; }
  // When the next timer or poll is due, or kNever.
  Time next_timer() const;

  const std::shared_ptr<CompletionQueue> completions = std::make_shared<CompletionQueue>();

 private:
  struct Tracked {
    RequestPtr request;
    std::shared_ptr<Task> task;
    // The backoff counts from here: the request's last progress, or its expected end if later.
    Time busy_until = {};
  };
  using Polled = std::multimap<Time, Tracked>;

  void after_poll(Polled::node_type node, bool worked);

  Time now_;
  std::vector<std::shared_ptr<Task>> ready_;
  std::multimap<Time, std::weak_ptr<Task>> timers_;
  std::unordered_map<uint64_t, Tracked> tracked_;  // requests that are not polled, by token
  uint64_t last_token_ = 0;
  // Ordered by the time of the next poll.
  Polled polled_;
  size_t polling_ = 0;  // requests that a thread has taken out of polled_
};

// Tasks that wait for the same event. wake_all() empties the list, which keeps no task alive.
class WaitList {
 public:
  void add(Task& task) { tasks_.push_back(task.weak_from_this()); }
  void wake_all(Scheduler& scheduler);

 private:
  std::vector<std::weak_ptr<Task>> tasks_;
};

template <class Lock>
bool Scheduler::progress(Lock& lock, Copier& copier) {
  if (!is_polling()) return false;
  Polled::node_type node = polled_.extract(polled_.begin());
  Request& request = *node.mapped().request;
  bool worked = false;
  ++polling_;
  lock.unlock();
  if (auto error = error_of([&] { worked = !request.done() && request.progress(copier); })) {
    request.finish(error);
  }
  lock.lock();
  --polling_;
  worked |= request.done();
  after_poll(std::move(node), worked);
  return worked;
}

}  // namespace tx
