#include "engine/progress.h"

#include <algorithm>

namespace tx {
namespace {

// Well over the time it takes to wake a thread, or two sleepers would never find back to spinning.
constexpr Duration kLongestSpin = 500us;
constexpr unsigned kRarestSpin = 256;  // one wait in this many
constexpr unsigned kYieldingSpins = 256;
constexpr Duration kLease = 2ms;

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
  thread_ = start_thread("tx-progress", [this] { run(); });
}

void Progress::stop(Lock& lock) {
  stopping_ = true;
  thread_wanted_.notify_one();
  interrupt_listener();
  wake_finished();
  lock.unlock();
  if (thread_.joinable()) thread_.join();
  lock.lock();
  while (callers_ > 0) let_others_in(lock, true);
  copier_.reset();
  poller_.reset();
}

void Progress::let_others_in(Lock& lock, bool yield) {
  if (!yield && !mutex_.wanted()) return cpu_relax();
  lock.unlock();
  do std::this_thread::yield();
  while (mutex_.wanted());
  lock.lock();
}

void Progress::after_call(bool prompt) {
  work_.on_leaving();
  wake_finished();
  if (stopping_) return;
  if (listening_) {
    // We may have used up an event meant for the listener, or made work that raises none.
    std::optional<Time> until = work_.prepare_to_sleep(Clock::now());
    if (!until || *until < listening_until_) interrupt_listener();
  } else if (callers_ == sleepers_.size()) {
    if (prompt) lease_ = {};
    if (dormant_ || (parked_ && (prompt || unattended_waiters()))) {
      parked_ = dormant_ = false;
      thread_wanted_.notify_one();
    }
  }
}

void Progress::wait(Lock& lock, const std::atomic<bool>& done, Time deadline, bool yielding) {
  if (done) return;
  ++callers_;
  // Peers ring a listener's doorbell for every frame, so take the background thread off the door.
  if (listening_ && !listener_done_) interrupt_listener();

  const Duration spin_time = spin_policy_.next();
  yielding |= spin_policy_.yields();
  bool slept = false, spun = false;
  Time now = Clock::now(), spin_until = now + spin_time;
  for (;; now = Clock::now()) {
    bool worked = step(lock, now);
    if (done || now >= deadline || stopping_) break;
    if (worked) spin_until = Clock::now() + spin_time;
    if (now < spin_until || busy()) {
      let_others_in(lock, yielding || work_.needs_cores() || now >= spin_until);
      spun = true;
      continue;
    }
    slept = true;
    if (!listening_) {
      if (!listen(lock, deadline, &done) || done) break;
      spin_until = Clock::now() + (expects_more() ? spin_time : 0s);
    } else {
      Waiter waiter{done};
      sleepers_.push_back(&waiter);
      after_call(true);
      waiter.woken.wait_until(lock, deadline, [&] { return done.load(); });
      std::erase(sleepers_, &waiter);
      break;
    }
  }
  // A yield may have given the core away for longer than a sleep would have.
  if (slept || spun) spin_policy_.learn(!slept && now < spin_until);
  --callers_;
  lease_ = now + kLease;
  after_call(false);
}

bool Progress::step(Lock& lock, Time now) {
  Poller::Events buffer;
  std::span<const epoll_event> events;
  if (now - last_events_ >= work_.event_interval() || now < last_events_) {
    events = poller_->wait(buffer, 0s);
    last_events_ = now;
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
    // Outside any one link, so there is nobody to blame. What was due is tried again.
  }
  wake_finished();
  return worked;
}

// Sleeps on the descriptors, and handles what they bring. False if a signal came.
bool Progress::listen(Lock& lock, Time deadline, const std::atomic<bool>* done) {
  Time now = Clock::now();
  std::optional<Time> until = work_.prepare_to_sleep(now);
  if (!until) return true;
  listening_ = true;
  listener_done_ = done;
  listening_until_ = std::min(*until, deadline);
  Duration timeout = listening_until_ - now;

  lock.unlock();
  Poller::Events buffer;
  std::span<const epoll_event> events = poller_->wait(buffer, timeout);
  lock.lock();

  listening_ = false;
  const bool woken = std::ranges::any_of(events, [](auto& event) { return event.data.u64 == 0; });
  if (std::exchange(interrupted_, false) || woken) poller_->rearm();
  last_events_ = now = Clock::now();
  poll(events, now);
  return !events.empty() || now >= listening_until_;
}

void Progress::wake_finished() {
  std::erase_if(sleepers_, [](Waiter* waiter) {
    if (waiter->done) waiter->woken.notify_one();
    return waiter->done.load();
  });
  if (listening_ && listener_done_ && *listener_done_) interrupt_listener();
}

void Progress::interrupt_listener() {
  if (listening_ && !std::exchange(interrupted_, true)) poller_->interrupt();
}

void Progress::run() {
  Lock lock = this->lock();
  Time spin_until;
  while (!stopping_) {
    Time now = Clock::now();
    bool attended = callers_ > sleepers_.size();
    if (attended || (now < lease_ && !unattended_waiters())) {
      // Calls that end at once never poll, so look for new peers and dead ones meanwhile.
      if (!attended) step(lock, now);
      if (stopping_ || (callers_ == sleepers_.size() && (unattended_waiters() || lease_ < now))) {
        continue;
      }
      parked_ = true;
      dormant_ = listening_ && now - last_events_ >= kLease;
      dormant_ ? thread_wanted_.wait(lock) : void(thread_wanted_.wait_for(lock, kLease));
      parked_ = dormant_ = false;
    } else if (step(lock, now)) {
      spin_until = Clock::now() + (work_.streaming() ? kLongestSpin : 0s);
      let_others_in(lock, false);
    } else if (now < spin_until || busy()) {
      let_others_in(lock, true);
    } else if (!listening_) {
      listen(lock, kNever, nullptr);
      spin_until = Clock::now() + (expects_more() ? kLongestSpin : 0s);
    }
  }
}

}  // namespace tx
