// Who drives the engine, and who sleeps where.
//
// All of an endpoint's state is under one lock, and whoever holds it may poll. A blocked caller
// polls for itself: it spins briefly, then sleeps. At most one thread, the listener, sleeps on the
// descriptors; other callers sleep until their transfer is done. The background thread stands in
// when no caller is there. It stays out for a moment after each call, so that a run of quick calls
// wakes no thread and makes no system call.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "base/copier.h"
#include "base/poller.h"
#include "base/thread.h"

namespace tx {

// How long a wait should spin. With more runnable threads than cores, spinning only keeps the peer
// from running; so after each spin in vain, twice as many waits go straight to sleep.
//
// The peer may also be on this core while another is idle. The kernel tends to wake a sleeper
// beside its waker, but it parts two threads that stay runnable. So the spins after one in vain
// yield.
class SpinPolicy {
 public:
  Duration next();
  bool yields() const { return yielding_spins_ > 0; }
  void learn(bool spinning_sufficed);

 private:
  unsigned interval_ = 1;
  unsigned waits_ = 0;           // since the last one that spun
  unsigned yielding_spins_ = 0;  // that are left
};

class Progress {
 public:
  // All of it is called under the lock.
  class Work {
   public:
    // False if there was nothing to do.
    virtual bool poll(std::span<const epoll_event> events, Time now) = 0;
    // When to poll again if no descriptor fires; or nothing, if there is work now.
    virtual std::optional<Time> prepare_to_sleep(Time now) = 0;

    // Moves a request on, with the lock released meanwhile. False if there was nothing to do.
    virtual bool progress(std::unique_lock<WaiterAwareMutex>& lock) = 0;
    // The calling thread is about to leave the engine.
    virtual void on_leaving() = 0;

    virtual Duration event_interval() const = 0;  // how often spinning has to ask the kernel
    virtual bool copying() const = 0;             // the copier has jobs
    virtual bool polling() const = 0;             // a request is due to be polled
    virtual bool needs_cores() const = 0;         // other threads are working for it
    virtual bool streaming() const = 0;           // more bytes, or room for them, will come at once
    virtual bool awaited() const = 0;             // an event loop awaits a transfer

   protected:
    ~Work() = default;
  };

  using Lock = std::unique_lock<WaiterAwareMutex>;

  explicit Progress(Work& work) : work_(work) {}

  Poller& poller() { return *poller_; }
  Copier& copier() { return *copier_; }

  void start();
  // Waits for every thread to leave, and closes the descriptors.
  void stop(Lock& lock);

  Lock lock() { return Lock(mutex_); }
  // Ends a call that changed something. With `prompt`, what it began should not wait for the next.
  void after_call(bool prompt);
  // Drives the engine until `done`, the deadline, or a signal. A `yielding` caller spins, but gives
  // its core to any thread that wants it.
  void wait(Lock& lock, const std::atomic<bool>& done, Time deadline, bool yielding);
  // Polls and copies once.
  bool step(Lock& lock, Time now);
  // Ends the listener's sleep. It needs no lock.
  void interrupt() { poller_->interrupt(); }

 private:
  struct Waiter {
    const std::atomic<bool>& done;
    std::condition_variable_any woken{};
  };

  void run();
  bool listen(Lock& lock, Time deadline, const std::atomic<bool>* done);
  bool poll(std::span<const epoll_event> events, Time now);
  void let_others_in(Lock& lock, bool yield);
  void wake_finished();
  void interrupt_listener();
  bool busy() const { return work_.copying() || work_.polling(); }
  // After a sleep. One that a timer has ended shows only that the peer is silent.
  bool expects_more() const { return work_.streaming() && last_events_ < listening_until_; }
  bool unattended_waiters() const { return !sleepers_.empty() || work_.awaited(); }

  Work& work_;
  std::optional<Poller> poller_{std::in_place};
  std::optional<Copier> copier_{std::in_place};

  WaiterAwareMutex mutex_;
  size_t callers_ = 0;  // inside wait()
  std::vector<Waiter*> sleepers_;
  bool listening_ = false;
  bool interrupted_ = false;
  const std::atomic<bool>* listener_done_ = nullptr;  // null if the background thread listens
  Time listening_until_;
  Time last_events_;

  SpinPolicy spin_policy_;

  std::thread thread_;
  std::condition_variable_any thread_wanted_;
  Time lease_;            // the background thread stays out until then
  bool parked_ = false;   // it looks in now and then
  bool dormant_ = false;  // it does not: a caller has been listening for a while
  bool stopping_ = false;
};

}  // namespace tx
