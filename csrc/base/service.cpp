#include "base/service.h"

#include "base/thread.h"

namespace tx {

ServicePtr Service::start(const char* name, Wrapper wrapper) {
  auto service = std::make_shared<Service>();
  ServicePtr handle(service.get(), [service](Service*) {
    std::lock_guard lock(service->mutex_);
    service->stopping_ = true;
    service->changed_.notify_one();
  });
  start_thread(name, [service, wrapper] {
    wrapper ? wrapper([&] { service->serve(); }) : service->serve();
  }).detach();
  return handle;
}

void Service::post(std::function<void()> work, Time when) {
  {
    std::lock_guard lock(mutex_);
    calls_.emplace(when, std::move(work));
  }
  changed_.notify_one();
}

RequestPtr Service::call(std::function<void()> work) {
  auto request = std::make_shared<Request>();
  post([this, request, work = std::move(work)]() mutable {
    std::optional<Error> error = error_of(std::exchange(work, nullptr));
    drop_discarded();
    request->finish(std::move(error));
  });
  return request;
}

void Service::discard(std::shared_ptr<const void> object) noexcept {
  std::lock_guard lock(mutex_);
  // If the list cannot grow, the object is dropped on this thread, which is slow but safe.
  error_of([&] { discarded_.push_back(std::move(object)); });
  changed_.notify_one();
}

void Service::drop_discarded() {
  std::unique_lock lock(mutex_);
  while (!discarded_.empty()) {
    auto objects = std::exchange(discarded_, {});
    lock.unlock();
    for (auto& object : objects) object.reset();
    lock.lock();
  }
}

bool Service::run_one(Time now) {
  std::unique_lock lock(mutex_);
  const bool has_discarded = !discarded_.empty();
  const bool due = !calls_.empty() && calls_.begin()->first <= now;
  auto call = due ? calls_.extract(calls_.begin()) : decltype(calls_)::node_type();
  lock.unlock();
  drop_discarded();
  if (due) error_of(call.mapped());
  return due || has_discarded;
}

void Service::serve() {
  while (true) {
    while (run_one(Clock::now())) continue;
    std::unique_lock lock(mutex_);
    const Time next = calls_.empty() ? kNever : calls_.begin()->first;
    if (!discarded_.empty() || next <= Clock::now()) continue;
    if (stopping_) return;
    next == kNever ? changed_.wait(lock) : void(changed_.wait_until(lock, next));
  }
}

}  // namespace tx
