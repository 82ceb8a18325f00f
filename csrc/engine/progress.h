// The progress loop: which thread polls the engine, and where each thread sleeps.
//
// All of an endpoint's state is under one lock, and whichever thread holds it may poll. A blocked
// caller polls for itself, so its transfer needs no switch between threads. It spins briefly, and
// then sleeps. At most one thread sleeps in epoll; other callers sleep on a condition variable
// until their transfer is done.
//
// The progress thread polls when no caller does. After each call it stays parked for a moment, so
// that a run of quick calls wakes no thread and makes no system call.
//
// Every method is called under that lock, except start(), lock() and interrupt().
#pragma once

#include <condition_variable>
#include <optional>

#include "base/copier.h"
#include "base/poller.h"
#include "base/thread.h"

namespace tx {

// Decides how long a wait spins before it sleeps.
//
// With more runnable threads than cores, spinning only keeps the peer from running. So after each
// spin that ends in a sleep, twice as many waits skip their spin.
//
// The peer may also be on this core while another core is idle. The kernel tends to wake a thread
// on its waker's core, but it separates two threads that both stay runnable. So the spins that
// follow a failed one yield the core.
class SpinPolicy {
 public:
  Duration next();
  bool yields() const { return yielding_spins_ > 0; }
  void learn(bool spinning_sufficed);

 private:
  unsigned interval_ = 1;        // every nth wait spins
  unsigned waits_ = 0;           // since the last one that spun
  unsigned yielding_spins_ = 0;  // how many more spins yield
};

class Progress {
 public:
  using Lock = std::unique_lock<WaiterAwareMutex>;

  // The engine, as the loop sees it.
  class Work {
   public:
    // Handles the events and all else that is due. Returns false if there was nothing to do.
    virtual bool poll(std::span<const epoll_event> events, Time now) = 0;
    // Returns when to poll again if no descriptor fires; or nothing, if there is work now.
    virtual std::optional<Time> prepare_to_sleep(Time now) = 0;
    // Polls one request, with the lock released meanwhile. Returns false if nothing moved.
    virtual bool progress(Lock& lock) = 0;
    // The calling thread is about to leave the engine.
    virtual void on_leaving() = 0;
    virtual Duration event_interval() const = 0;  // how often a spinning thread asks epoll
    virtual bool copying() const = 0;             // the copier has jobs
    virtual bool polling() const = 0;             // a request is due to be polled
    virtual bool needs_cores() const = 0;         // other threads are working for the engine
    virtual bool streaming() const = 0;           // a link will be readable or writable very soon
    virtual bool awaited() const = 0;             // an event loop awaits a transfer

   protected:
    ~Work() = default;
  };

  explicit Progress(Work& work) : work_(work) {}

  Poller& poller() { return *poller_; }
  Copier& copier() { return *copier_; }
  Lock lock() { return Lock(mutex_); }

  // Starts the progress thread.
  void start();
  // Waits for every thread to leave, and closes the descriptors.
  void stop(Lock& lock);

  // Drives the engine until `done`, the deadline, or a signal. A `yielding` caller spins, but gives
  // its core to any thread that wants it.
  void wait(Lock& lock, const std::atomic<bool>& done, Time deadline, bool yielding);
  // Must end every call that changed the engine, so that some thread goes on with the new work.
  // With `urgent` the progress thread starts at once, and does not wait for the caller's next call.
  void after_call(bool urgent);
  // Wakes the thread that is in epoll.
  void interrupt() { poller_->interrupt(); }

 private:
  // Who is asleep in epoll.
  enum class InEpoll {
    kNobody,
    kCaller,
    kProgressThread,
    kInterrupted,  // either of those two, which has been woken but does not have the lock yet
  };

  enum class ThreadState {
    kRunning,  // it polls, or it is in epoll
    kParked,   // callers are active, so it wakes only now and then to see whether they still are
    kDormant,  // a caller has been in epoll for a while, so it sleeps until after_call() wakes it
  };

  // A caller that sleeps on a condition variable, since another thread is in epoll.
  struct Sleeper {
    const std::atomic<bool>& done;
    std::condition_variable_any woken{};
  };

  void sleep_until_done(Lock& lock, const std::atomic<bool>& done, Time deadline);
  void run_thread();
  void park_thread(Lock& lock, Time now);

  bool step(Lock& lock, Time now);
  bool poll(std::span<const epoll_event> events, Time now);
  bool sleep_in_epoll(Lock& lock, Time deadline, const std::atomic<bool>* callers_done);
  void interrupt_epoll();
  void wake_finished();
  void let_others_in(Lock& lock, bool yield);

  bool busy() const { return work_.copying() || work_.polling(); }
  bool has_polling_caller() const { return callers_ > sleepers_.size(); }
  // Whether somebody waits for a transfer and relies on another thread to poll.
  bool has_passive_waiter() const { return !sleepers_.empty() || work_.awaited(); }
  // Whether to spin after a sleep in epoll. A sleep that timed out shows that the peer is silent.
  bool expects_more() const { return work_.streaming() && last_epoll_ < epoll_deadline_; }

  Work& work_;
  std::optional<Poller> poller_{std::in_place};
  std::optional<Copier> copier_{std::in_place};
  WaiterAwareMutex mutex_;
  bool stopping_ = false;

  size_t callers_ = 0;  // the threads inside wait()
  std::vector<Sleeper*> sleepers_;
  SpinPolicy spin_policy_;

  InEpoll in_epoll_ = InEpoll::kNobody;
  const std::atomic<bool>* epoll_callers_done_ = nullptr;  // in the state kCaller
  Time epoll_deadline_;
  Time last_epoll_;  // when epoll last returned

  std::thread thread_;
  ThreadState thread_state_ = ThreadState::kRunning;
  std::condition_variable_any thread_wanted_;
  Time parked_until_;  // the progress thread expects another call until then
};

}  // namespace tx
