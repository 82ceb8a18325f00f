// Starts the library's threads, and has helpers for threads that spin. Thread-safe.
#pragma once

#include <pthread.h>

#include <atomic>
#include <functional>
#include <mutex>
#include <string_view>
#include <thread>

#include "base/error.h"

namespace tx {

// The new thread blocks every signal, so that Ctrl-C goes to a thread that can handle it.
// Throws kLimitExceeded, as "Could not <action>".
std::thread start_thread(const char* name, std::function<void()> body,
                         std::string_view action = "start a thread");

// Allocates the calling thread's thread-local data ahead of its first use. glibc allocates a shared
// library's thread-local data lazily, and aborts if that fails. Without this call, the C++
// runtime's data could first be needed to throw an out-of-memory error. start_thread() calls this
// function, and a library thread that Python starts must call it before it waits.
void claim_thread_local_data();
// Called by claim_thread_local_data(). memory/pool.cpp sets it at load time, because that file has
// a thread-local object with a destructor, and registering the destructor allocates too.
inline void (*thread_local_initializer)() = nullptr;

// Tells the CPU that this thread is spinning.
inline void cpu_relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// A mutex that tells whether other threads are waiting for it, so that a thread can spin while
// holding it and unlock only when it has to.
class WaiterAwareMutex {
 public:
  void lock() {
    if (mutex_.try_lock()) return;
    ++waiting_;
    mutex_.lock();
    --waiting_;
  }
  bool try_lock() { return mutex_.try_lock(); }
  void unlock() { mutex_.unlock(); }
  // Whether a thread is blocked in lock().
  bool has_waiters() const { return waiting_.load(std::memory_order_relaxed) > 0; }

 private:
  std::mutex mutex_;
  std::atomic<int> waiting_ = 0;
};

}  // namespace tx
