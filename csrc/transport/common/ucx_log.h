// UCX says why a call failed only in its log. This keeps what it logs during our calls, for the
// error to quote, and off the terminal. It serves NIXL's UCX too, and needs no header of UCX's.
#pragma once

#include <string>

namespace tx::ucx {

// For the libucp at `path`, which is loaded already. With `echo`, what is kept is printed all the
// same. Used under the GIL.
void hook_log(const std::string& path, bool echo);

// Keeps what this thread logs. The application's own use of UCX is left alone.
class LogCapture {
 public:
  LogCapture();
  LogCapture(const LogCapture&) = delete;
  ~LogCapture();

 private:
  const bool was_capturing_;
};

// The first errors and warnings since the last call, or since the capture began.
std::string take_log();

}  // namespace tx::ucx
