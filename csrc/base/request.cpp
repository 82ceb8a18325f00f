#include "base/request.h"

#include <unistd.h>

#include <algorithm>

#include "base/fd.h"

namespace tx {
namespace {

constexpr Duration kLongestBusyPoll = 2ms, kLongestPause = 200ms;

// Made in advance, since copying an exception allocates nothing.
const Error kOutOfMemory = os_error("allocate memory", ENOMEM);

}  // namespace

Error out_of_memory() { return kOutOfMemory; }

Duration backoff_after(Duration waited) {
  return waited < kLongestBusyPoll ? 0s : std::min(waited / 16, kLongestPause);
}

void CompletionQueue::set_wakeup(std::function<void()> wakeup) {
  std::lock_guard lock(mutex_);
  wakeup_ = std::move(wakeup);
}

void CompletionQueue::push(uint64_t number, bool wake) {
  std::lock_guard lock(mutex_);
  numbers_.push_back(number);
  empty_ = false;
  if (wake && wakeup_) wakeup_();
}

std::vector<uint64_t> CompletionQueue::take() {
  std::lock_guard lock(mutex_);
  std::vector<uint64_t> taken = numbers_;  // the capacity stays, so a push seldom allocates
  numbers_.clear();
  empty_ = true;
  return taken;
}

void CompletionQueue::wake() {
  std::lock_guard lock(mutex_);
  if (wakeup_) wakeup_();
}

void Request::finish(std::optional<Error> error) noexcept {
  std::lock_guard lock(mutex_);
  if (done()) return;
  error_ = std::move(error);
  done_.store(true, std::memory_order_release);
  // The completion must not be lost, so retry until there is memory to queue it.
  while (queue_ && error_of([&] { queue_->push(token_); })) usleep(1000);
}

}  // namespace tx
