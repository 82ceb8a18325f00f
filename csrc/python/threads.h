// The threads that run Python for the core, whose own threads never take the GIL. Thread-safe.
#pragma once

#include "base/service.h"
#include "python/interpreter.h"

namespace tx {

// A service whose calls may use WithGil. Throws kLimitExceeded.
ServicePtr start_python_service(const char* name);
// The one that starts libraries and makes every call of every third party's backend. It runs for as
// long as anything holds it.
ServicePtr backend_service();

class WithGil {
 public:
  WithGil() {
    surviving_shutdown([this] { state_ = PyGILState_Ensure(); });
  }
  WithGil(const WithGil&) = delete;
  ~WithGil() {
    surviving_shutdown([this] { PyGILState_Release(state_); });
  }

 private:
  PyGILState_STATE state_;
};

// The text of an exception. Used under the GIL.
std::string text_of(const nb::python_error& error);

// Runs `work` under the GIL. A Python exception becomes an Error.
template <class Work>
auto in_python(Work work) {
  WithGil gil;
  try {
    return work();
  } catch (const nb::python_error& error) {
    throw Error(ErrorCode::kOther, text_of(error));
  } catch (const nb::cast_error&) {
    throw Error(ErrorCode::kOther, "it returned a value of the wrong type");
  }
}

// For a thread that has the GIL and none of the core's locks. While this exists, what
// share_with_core() made may be destroyed on that thread.
class MayRunPython {
 public:
  MayRunPython();
  MayRunPython(const MayRunPython&) = delete;
  ~MayRunPython();

 private:
  const bool before_;
};

void destroy_under_gil(std::shared_ptr<void> object) noexcept;

// Shares Python references with code that may drop them on any thread, and under any lock. If that
// was the last, the backend service destroys them, or the main thread if that cannot be started.
template <class T>
std::shared_ptr<T> share_with_core(T references) {
  auto object = std::make_shared<T>(std::move(references));
  T* pointer = object.get();
  return {pointer,
          [object = std::move(object)](T*) mutable { destroy_under_gil(std::move(object)); }};
}

}  // namespace tx
