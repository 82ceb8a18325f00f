// Starting the library's threads, and spinning in them.
#pragma once

#include <pthread.h>

#include <atomic>
#include <functional>
#include <mutex>
#include <string_view>
#include <thread>

#include "base/error.h"

namespace tx {

// The thread blocks every signal, so that Ctrl-C goes to a thread that can answer it.
// Throws kLimitExceeded, as "Could not <action>".
std::thread start_thread(const char* name, std::function<void()> body,
                         std::string_view action = "start a thread");

// A library's thread-local data is allocated on first use, and glibc aborts if that fails. The C++
// runtime's would otherwise be first used to throw the very error that says memory has run out.
// start_thread() calls this, and a thread of ours that Python starts must do so before it waits.
void claim_thread_local_data();
// Set as the library is loaded, by the one file that has a thread-local object with a destructor.
// Registering that destructor allocates too.
inline void (*thread_local_initializer)() = nullptr;

// Tells the CPU that this thread is spinning.
inline void cpu_relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// A mutex whose holder can tell that others want it, and so spin without ever unlocking in vain.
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
  bool wanted() const { return waiting_.load(std::memory_order_relaxed) > 0; }

 private:
  std::mutex mutex_;
  std::atomic<int> waiting_ = 0;
};

}  // namespace tx
