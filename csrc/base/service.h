// A thread for slow calls, such as starting a library, connecting and registering memory. It runs
// them one at a time, in order, and has no CUDA context current between them. Thread-safe.
#pragma once

#include <condition_variable>
#include <map>

#include "base/request.h"

namespace tx {

class Service {
 public:
  // Runs the whole life of the thread, and so can give it a state of its own.
  using Wrapper = void (*)(const std::function<void()>& serve);

  // The thread ends once the result has been dropped and all that is due has run.
  // Throws kLimitExceeded.
  static std::shared_ptr<Service> start(const char* name, Wrapper wrapper = nullptr);

  void post(std::function<void()> work, Time when = {});
  // The request ends with what `work` throws, once `work` has been destroyed.
  RequestPtr call(std::function<void()> work);
  // Drops a reference on the thread, before its next call.
  void discard(std::shared_ptr<const void> object) noexcept;
  // Drops those references now. Only for the thread itself.
  void collect();

  // Runs one call that is due. A service that was not started has no thread, and needs this.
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

// Shares an object whose destructor is a slow call.
template <class T>
std::shared_ptr<T> destroyed_on(ServicePtr service, std::shared_ptr<T> object) {
  T* pointer = object.get();
  return {pointer, [service = std::move(service), object = std::move(object)](T*) mutable {
            std::exchange(service, nullptr)->discard(std::move(object));
          }};
}

}  // namespace tx
