// The service threads that run Python code for the C++ core, whose own threads never take the GIL.
//
// Thread-safe.
#pragma once

#include "base/service.h"
#include "python/interpreter.h"

namespace tx {

// Starts a service thread whose calls may use WithGil. Throws kLimitExceeded.
ServicePtr start_python_service(const char* name);
// Returns the process's backend thread, and starts it if need be. That thread starts transport
// libraries and makes every call of every third party's backend. It runs for as long as anything
// holds the pointer.
ServicePtr backend_service();

// Takes the GIL for a scope.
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

// Marks a scope in which this thread has the GIL and none of the core's locks. Within it, an object
// from share_with_core() is destroyed at once, on this thread, when its last owner drops it.
class MayRunPython {
 public:
  MayRunPython();
  MayRunPython(const MayRunPython&) = delete;
  ~MayRunPython();

 private:
  const bool before_;
};

// Drops `object` on a thread that has the GIL: this one within a MayRunPython scope, and otherwise
// the backend thread, or the main thread if the backend thread cannot be started.
void destroy_under_gil(std::shared_ptr<void> object) noexcept;

// Wraps Python references in a pointer that may be dropped on any thread, and under any lock. The
// last owner passes them to destroy_under_gil().
template <class T>
std::shared_ptr<T> share_with_core(T references) {
  auto object = std::make_shared<T>(std::move(references));
  T* pointer = object.get();
  return {pointer,
          [object = std::move(object)](T*) mutable { destroy_under_gil(std::move(object)); }};
}

}  // namespace tx
