// What the core asks of the world, answered by the test instead. With these, and with channels in
// memory, the core runs on one thread and does the same on every run.
#pragma once

#include <sys/uio.h>

#include <cstdlib>
#include <functional>
#include <iostream>

namespace tx::test {

// Does one piece of a direct copy, and returns 0 or an errno.
extern std::function<int(pid_t process, const iovec& to, const iovec& from)> on_direct_copy;

template <class... Parts>
void check(bool references, const Parts&... complaint) {
  if (references) return;
  ((std::cerr << "FAILED: ") << ... << complaint) << std::endl;
  std::abort();
}

}  // namespace tx::test
