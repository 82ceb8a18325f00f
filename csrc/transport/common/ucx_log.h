// Captures UCX's log, which is the only place where UCX says why a call failed.
//
// The errors and warnings that UCX logs during this library's calls are kept for an Error to quote,
// and are not printed. This works for the UCX inside NIXL too, and needs no UCX header. Each thread
// has its own captured text.
#pragma once

#include <string>

namespace tx::ucx {

// Installs the log handler in the libucp at `path`, which must be loaded already. With `echo`,
// captured lines are also printed. Used under the GIL.
void hook_log(const std::string& path, bool echo);

// Captures what UCX logs on this thread while the object exists. The application's own use of UCX
// is not affected.
class LogCapture {
 public:
  LogCapture();
  LogCapture(const LogCapture&) = delete;
  ~LogCapture();

 private:
  const bool was_capturing_;
};

// Returns the first errors and warnings captured since the last call, or since the capture began.
std::string take_log();

}  // namespace tx::ucx
