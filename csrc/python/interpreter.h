// Helpers for calling the Python interpreter: references, strings, calls, and releasing the GIL.
//
// Used under the GIL.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <string_view>

namespace tx {

namespace nb = nanobind;

// Takes ownership of a new reference from the C API. If it is null, throws the pending Python
// error.
inline nb::object own(PyObject* object) {
  if (!object) throw nb::python_error();
  return nb::steal(object);
}

inline nb::object to_str(std::string_view text, const char* errors = "replace") {
  return own(PyUnicode_DecodeUTF8(text.data(), text.size(), errors));
}

// The result is valid for as long as `text` is alive.
inline std::string_view to_utf8(nb::handle text) {
  Py_ssize_t size;
  const char* data = PyUnicode_AsUTF8AndSize(text.ptr(), &size);
  if (!data) throw nb::python_error();
  return {data, size_t(size)};
}

// The result is valid for as long as `bytes` is alive.
inline std::string_view bytes_in(nb::handle bytes) {
  if (!PyBytes_Check(bytes.ptr())) throw nb::type_error("expected bytes");
  return {PyBytes_AS_STRING(bytes.ptr()), size_t(PyBytes_GET_SIZE(bytes.ptr()))};
}

// Runs a C API call that may wait for the GIL. Before Python 3.14, a daemon thread that waits for
// the GIL during shutdown is ended by unwinding its stack, which would abort the process in the C++
// frames above this one. So this blocks the thread forever instead, as 3.14 does.
template <class Call>
[[gnu::noinline]] void surviving_shutdown(Call call) {
  struct ParkUnlessReturned {
    bool returned = false;
    ~ParkUnlessReturned() {
      while (!returned) pause();
    }
  } guard;
  call();
  guard.returned = true;
}

inline nb::object call_python(nb::handle object, const char* method, const nb::tuple& arguments) {
  PyObject* result = nullptr;
  surviving_shutdown([&] {
    PyObject* callable = PyObject_GetAttrString(object.ptr(), method);
    if (callable) result = PyObject_Call(callable, arguments.ptr(), nullptr);
    Py_XDECREF(callable);
  });
  return own(result);
}

// Imports a module and calls one of its functions, for work that has no native path.
inline nb::object call_python(const char* module, const char* function,
                              const nb::tuple& arguments) {
  PyObject* imported = nullptr;
  surviving_shutdown([&] { imported = PyImport_ImportModule(module); });
  return call_python(own(imported), function, arguments);
}

// Releases the GIL for a scope.
class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() {
    surviving_shutdown([this] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* state_;
};
using Unlocked = nb::call_guard<WithoutGil>;

}  // namespace tx
