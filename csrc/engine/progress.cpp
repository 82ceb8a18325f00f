#include "engine/progress.h"

#include <algorithm>

namespace tx {
namespace {

// This is well over the time that it takes to wake a thread. Otherwise two peers that have both
// gone to sleep would never get back to spinning.
constexpr Duration kLongestSpin = 500us;
constexpr unsigned kRarestSpin = 256;  // at least every nth wait spins
constexpr unsigned kYieldingSpins = 256;
// How long the progress thread leaves the polling to a caller that has just returned.
constexpr Duration kParkTime = 2ms;

}  // namespace

Duration SpinPolicy::next() {
  if (++waits_ < interval_) return 0s;
  waits_ = 0;
  return kLongestSpin;
}

void SpinPolicy::learn(bool spinning_sufficed) {
  if (waits_ != 0) return;
  interval_ = spinning_sufficed ? 1 : std::min(2 * interval_, kRarestSpin);
  yielding_spins_ = spinning_sufficed ? yielding_spins_ - yields() : kYieldingSpins;
}

void Progress::start() {
  thread_ = start_thread("tx-progress", [this] { run_thread(); });
}

void Progress::stop(Lock& lock) {
  stopping_ = true;
  thread_wanted_.notify_one();
  interrupt_epoll();
  wake_finished();
  lock.unlock();
  if (thread_.joinable()) thread_.join();
  lock.lock();
  while (callers_ > 0) let_others_in(lock, true);
  copier_.reset();
  poller_.reset();
}

// ---- Callers ----

void Progress::wait(Lock& lock, const std::atomic<bool>& done, Time deadline, bool yielding) {
  if (done) return;
  ++callers_;
  // While a caller polls, take the progress thread out of epoll, or peers would wake it for every
  // frame.
  if (in_epoll_ == InEpoll::kProgressThread) interrupt_epoll();

  const Duration spin_time = spin_policy_.next();
  yielding |= spin_policy_.yields();
  bool slept = false, spun = false;
  Time now = Clock::now(), spin_until = now + spin_time;
  for (;; now = Clock::now()) {
    const bool worked = step(lock, now);
    if (done || now >= deadline || stopping_) break;
    if (worked) spin_until = Clock::now() + spin_time;
    if (now < spin_until || busy()) {
      spun = true;
      let_others_in(lock, yielding || work_.needs_cores() || now >= spin_until);
    } else if (in_epoll_ == InEpoll::kNobody) {
      slept = true;
      if (!sleep_in_epoll(lock, deadline, &done) || done) break;
      spin_until = Clock::now() + (expects_more() ? spin_time : 0s);
    } else {
      slept = true;
      sleep_until_done(lock, done, deadline);
      break;
    }
  }
  // A spin that overran its time while yielding counts as failed, since a sleep would have been
  // quicker.
  if (slept || spun) spin_policy_.learn(!slept && now < spin_until);
  --callers_;
  parked_until_ = now + kParkTime;
  after_call(false);
}

void Progress::sleep_until_done(Lock& lock, const std::atomic<bool>& done, Time deadline) {
  Sleeper sleeper{done};
  sleepers_.push_back(&sleeper);
  after_call(true);
  sleeper.woken.wait_until(lock, deadline, [&] { return done.load(); });
  std::erase(sleepers_, &sleeper);
}

void Progress::after_call(bool urgent) {
  work_.on_leaving();
  wake_finished();
  if (stopping_) return;
  if (in_epoll_ != InEpoll::kNobody) {
    // The call may have consumed an event that was meant for the thread in epoll, or have made work
    // that raises no event.
    const std::optional<Time> until = work_.prepare_to_sleep(Clock::now());
    if (!until || *until < epoll_deadline_) interrupt_epoll();
  } else if (!has_polling_caller()) {
    if (urgent) parked_until_ = {};
    if (thread_state_ == ThreadState::kDormant ||
        (thread_state_ == ThreadState::kParked && (urgent || has_passive_waiter()))) {
      thread_state_ = ThreadState::kRunning;
      thread_wanted_.notify_one();
    }
  }
}

// ---- The progress thread ----

void Progress::run_thread() {
  Lock lock = this->lock();
  Time spin_until;
  while (!stopping_) {
    const Time now = Clock::now();
    if (has_polling_caller() || (now < parked_until_ && !has_passive_waiter())) {
      park_thread(lock, now);
    } else if (step(lock, now)) {
      spin_until = Clock::now() + (work_.streaming() ? kLongestSpin : 0s);
      let_others_in(lock, false);
    } else if (now < spin_until || busy()) {
      let_others_in(lock, true);
    } else if (in_epoll_ == InEpoll::kNobody) {
      sleep_in_epoll(lock, kNever, nullptr);
      spin_until = Clock::now() + (expects_more() ? kLongestSpin : 0s);
    }
  }
}

void Progress::park_thread(Lock& lock, Time now) {
  // Calls that end at once never poll, so look for new peers and dead ones first.
  if (!has_polling_caller()) step(lock, now);
  // That step may have released the lock, and a call may have needed this thread meanwhile.
  const bool is_needed = !has_polling_caller() && (has_passive_waiter() || parked_until_ < now);
  if (stopping_ || is_needed) return;

  if (in_epoll_ != InEpoll::kNobody && now - last_epoll_ >= kParkTime) {
    thread_state_ = ThreadState::kDormant;
    thread_wanted_.wait(lock);
  } else {
    thread_state_ = ThreadState::kParked;
    thread_wanted_.wait_for(lock, kParkTime);
  }
  thread_state_ = ThreadState::kRunning;
}

// ---- What both do ----

// Polls the links, copies one slice, and polls one request. Returns false if nothing moved.
bool Progress::step(Lock& lock, Time now) {
  Poller::Events buffer;
  std::span<const epoll_event> events;
  if (now - last_epoll_ >= work_.event_interval() || now < last_epoll_) {
    events = poller_->wait(buffer, 0s);
    last_epoll_ = now;
  }
  bool worked = poll(events, now);
  if (work_.copying()) {
    lock.unlock();
    worked |= copier_->work();
    lock.lock();
  }
  return work_.progress(lock) || worked;
}

bool Progress::poll(std::span<const epoll_event> events, Time now) {
  bool worked = true;
  try {
    worked = work_.poll(events, now);
  } catch (const std::bad_alloc&) {
    // This happened outside any one link, so no transfer fails. What was due is tried again.
  }
  wake_finished();
  return worked;
}

// Sleeps in epoll, and handles the events. `callers_done` is null for the progress thread. Returns
// false if a signal ended the sleep.
bool Progress::sleep_in_epoll(Lock& lock, Time deadline, const std::atomic<bool>* callers_done) {
  Time now = Clock::now();
  const std::optional<Time> until = work_.prepare_to_sleep(now);
  if (!until) return true;
  in_epoll_ = callers_done ? InEpoll::kCaller : InEpoll::kProgressThread;
  epoll_callers_done_ = callers_done;
  epoll_deadline_ = std::min(*until, deadline);
  const Duration timeout = epoll_deadline_ - now;

  lock.unlock();
  Poller::Events buffer;
  const std::span<const epoll_event> events = poller_->wait(buffer, timeout);
  lock.lock();

  // interrupt() takes no lock, so it shows only as an event with token 0.
  const bool interrupted =
      in_epoll_ == InEpoll::kInterrupted ||
      std::ranges::any_of(events, [](const epoll_event& event) { return event.data.u64 == 0; });
  in_epoll_ = InEpoll::kNobody;
  if (interrupted) poller_->rearm();
  last_epoll_ = now = Clock::now();
  poll(events, now);
  return !events.empty() || now >= epoll_deadline_;
}

void Progress::interrupt_epoll() {
  if (in_epoll_ == InEpoll::kNobody || in_epoll_ == InEpoll::kInterrupted) return;
  in_epoll_ = InEpoll::kInterrupted;
  poller_->interrupt();
}

// Wakes each caller whose transfer is done, wherever it sleeps.
void Progress::wake_finished() {
  std::erase_if(sleepers_, [](Sleeper* sleeper) {
    if (sleeper->done) sleeper->woken.notify_one();
    return sleeper->done.load();
  });
  if (in_epoll_ == InEpoll::kCaller && *epoll_callers_done_) interrupt_epoll();
}

// One turn of a spin. It releases the lock only to yield, or if another thread wants it.
void Progress::let_others_in(Lock& lock, bool yield) {
  if (!yield && !mutex_.has_waiters()) return cpu_relax();
  lock.unlock();
  do std::this_thread::yield();
  while (mutex_.has_waiters());
  lock.lock();
}

}  // namespace tx
