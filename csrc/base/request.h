// An operation that ends later: a batch of reads, a copy, a wait for a stream, or a slow call.
// Thread-safe, except that only one thread at a time calls progress().
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "base/clock.h"
#include "base/error.h"

namespace tx {

class Copier;

// Numbers that other threads leave for an engine.
class CompletionQueue {
 public:
  // Sets the function that ends the engine's sleep. It may be empty.
  void set_wakeup(std::function<void()> wakeup);
  void push(uint64_t number, bool wake = true);
  bool empty() const { return empty_; }
  std::vector<uint64_t> take();
  void wake();

 private:
  std::mutex mutex_;
  std::function<void()> wakeup_;
  std::vector<uint64_t> numbers_;
  std::atomic<bool> empty_ = true;
};

// A plain Request is finished by whichever thread does its work.
class Request {
 public:
  virtual ~Request() = default;

  // Whether it moves on only in progress().
  virtual bool is_polled() const { return false; }
  // Does a bounded amount of work, outside the engine's lock. False if it could only wait. It may
  // throw in place of finishing with an error.
  virtual bool progress(Copier&) { return false; }
  // Asks it to end soon. It must not block, and the request may succeed all the same.
  virtual void cancel() {}

  // Says that its memory will not be touched again. Only the first call counts.
  void finish(std::optional<Error> error = {}) noexcept;
  bool done() const { return done_.load(std::memory_order_acquire); }
  // Valid once it is done.
  const std::optional<Error>& error() const { return error_; }

  // The bytes that have arrived, where a request can tell.
  std::atomic<uint64_t> moved = 0;
  // How long it should take. It is polled without a pause for that long.
  Duration expected{};

 private:
  friend class Scheduler;

  std::mutex mutex_;
  std::atomic<bool> done_ = false;
  std::optional<Error> error_;
  std::shared_ptr<CompletionQueue> queue_;
  uint64_t token_ = 0;
  Time due_;  // for its next poll
};
using RequestPtr = std::shared_ptr<Request>;

Error out_of_memory();
inline Error cancelled(const char* work) {
  return Error(ErrorCode::kCancelled, "the ", work, " was cancelled");
}

// The pause between two polls of something that has shown no progress for this long. It is a small
// part of that time, so that a stopped peer or a long kernel costs almost no CPU.
Duration pause_after(Duration waited);

// Runs `work`, and returns what it throws.
template <class Work>
std::optional<Error> error_of(Work&& work) noexcept {
  try {
    work();
    return std::nullopt;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return out_of_memory();
  }
}

}  // namespace tx
