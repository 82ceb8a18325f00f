// A service thread, which makes the slow calls: those that may block, such as starting a library,
// connecting and registering memory, and so must not run under the engine's lock.
//
// The thread makes the calls one at a time, in order, and has no CUDA context current between them.
// It also destroys objects whose destructors are slow. Thread-safe.
#pragma once

#include <condition_variable>
#include <map>

#include "base/request.h"

namespace tx {

class Service {
 public:
  // Wraps the thread's main loop, `serve`, so that it can set up thread-local state around it.
  using Wrapper = void (*)(const std::function<void()>& serve);

  // Starts the thread, which ends once the returned pointer has been dropped and every call that is
  // due has run. Throws kLimitExceeded.
  static std::shared_ptr<Service> start(const char* name, Wrapper wrapper = nullptr);

  // Runs `work` on the thread, no earlier than `when`. An Error that it throws is ignored.
  void post(std::function<void()> work, Time when = {});
  // Runs `work` on the thread. The request finishes, with the Error that `work` threw if any, once
  // `work` and all discarded objects have been destroyed.
  RequestPtr call(std::function<void()> work);
  // Hands a reference to the service thread, which drops it before its next call.
  void discard(std::shared_ptr<const void> object) noexcept;
  // Drops at once the references that were passed to discard(). Only for the service thread.
  void drop_discarded();

  // Runs one call that is due, and returns false if there was nothing to do. A Service that was not
  // made by start() has no thread, and is driven through this method.
  bool run_one(Time now);

 private:
  void serve();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::multimap<Time, std::function<void()>> calls_;
  std::vector<std::shared_ptr<const void>> discarded_;
  bool stopping_ = false;
};
using ServicePtr = std::shared_ptr<Service>;

// Returns a pointer to `object` whose last copy hands the object to the service thread to be
// destroyed. It is for objects whose destructor is a slow call.
template <class T>
std::shared_ptr<T> destroyed_on(ServicePtr service, std::shared_ptr<T> object) {
  T* pointer = object.get();
  return {pointer, [service = std::move(service), object = std::move(object)](T*) mutable {
            std::exchange(service, nullptr)->discard(std::move(object));
          }};
}

}  // namespace tx
