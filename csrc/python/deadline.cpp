#include "python/deadline.h"

#include "base/error.h"

namespace tx {
namespace {

constexpr double kUnlimitedTimeout = 1e9;  // in seconds; this or more means no limit

}  // namespace

std::optional<Duration> duration_of(nb::handle timeout) {
  if (timeout.is_none()) return std::nullopt;
  double seconds = PyFloat_AsDouble(timeout.ptr());
  if (PyErr_Occurred()) {
    PyErr_Clear();
    throw Error(ErrorCode::kBadType, "timeout is a number of seconds or None, not a ",
                Py_TYPE(timeout.ptr())->tp_name, ".");
  }
  if (!(seconds >= 0))
    throw Error(ErrorCode::kBadValue, "timeout is ", seconds, "; it must be 0 or more.");
  if (seconds >= kUnlimitedTimeout) return std::nullopt;
  return std::chrono::ceil<Duration>(std::chrono::duration<double>(seconds));
}

Deadline::Deadline(nb::handle timeout, std::optional<Duration> endpoint_timeout) {
  const auto limit = timeout.is(Py_Ellipsis) ? renewal_ = endpoint_timeout : duration_of(timeout);
  at_ = limit ? Clock::now() + *limit : kNever;
}

void check_signals() {
  if (PyErr_CheckSignals()) throw nb::python_error();
}

}  // namespace tx
