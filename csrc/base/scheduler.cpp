#include "base/scheduler.h"

#include <algorithm>

namespace tx {
namespace {

constexpr Duration kRetryWithoutMemory = 10ms;

}  // namespace

void Scheduler::wake(Task& task) {
  if (task.ready_) return;
  ready_.push_back(task.shared_from_this());
  task.ready_ = true;
}

RequestPtr Scheduler::track(RequestPtr request, Task& task) {
  if (request->is_polled()) {
    request->due_ = now_;
    polled_.emplace(now_, Tracked{request, task.shared_from_this(), now_ + request->expected});
    return request;
  }
  std::lock_guard lock(request->mutex_);
  if (request->done()) {
    wake(task);
  } else {
    tracked_.emplace(++last_token_, Tracked{request, task.shared_from_this()});
    request->token_ = last_token_;
    request->queue_ = completions;
  }
  return request;
}

void Scheduler::cancel(const RequestPtr& request) {
  if (!request || request->done()) return;
  request->cancel();
  if (!request->is_polled() || request->due_ <= now_) return;
  auto [first, last] = polled_.equal_range(request->due_);
  auto found = std::find_if(first, last, [&](auto& one) { return one.second.request == request; });
  if (found == last) return;
  Polled::node_type node = polled_.extract(found);
  node.key() = request->due_ = now_;
  polled_.insert(std::move(node));
}

void Scheduler::after_poll(Polled::node_type node, bool worked) {
  Tracked& tracked = node.mapped();
  const bool done = tracked.request->done();
  if (done && !error_of([&] { wake(*tracked.task); })) return;
  if (worked) tracked.busy_until = std::max(tracked.busy_until, now_);
  node.key() = tracked.request->due_ = now_ + backoff_after(now_ - tracked.busy_until);
  polled_.insert(std::move(node));
}

bool Scheduler::run() {
  if (!completions->empty()) {
    ready_.reserve(ready_.size() + tracked_.size());
    for (uint64_t token : completions->take()) wake(*tracked_.extract(token).mapped().task);
  }
  for (; !timers_.empty() && timers_.begin()->first <= now_; timers_.erase(timers_.begin())) {
    if (auto task = timers_.begin()->second.lock()) wake(*task);
  }
  if (ready_.empty()) return false;
  for (size_t next = 0; next < ready_.size(); ++next) {
    const std::shared_ptr<Task> task = std::move(ready_[next]);
    task->ready_ = false;
    try {
      task->advance();
    } catch (const std::bad_alloc&) {
      error_of([&] { wake_at(now_ + kRetryWithoutMemory, *task); });
    }
  }
  ready_.clear();
  return true;
}

Time Scheduler::next_timer() const {
  return std::min(timers_.empty() ? kNever : timers_.begin()->first,
                  polled_.empty() ? kNever : polled_.begin()->first);
}

void WaitList::wake_all(Scheduler& scheduler) {
  for (const auto& waiter : std::exchange(tasks_, {})) {
    if (auto task = waiter.lock()) scheduler.wake(*task);
  }
}

}  // namespace tx
