// Fakes of the system calls that the core makes: process_vm_readv, getrandom and sched_getaffinity.
//
// With these fakes and in-memory channels, the core runs on one thread and behaves the same on
// every run.
#pragma once

#include <sys/uio.h>

#include <functional>

namespace tx::test {

// Set by the test. It is called for each piece of a direct copy, and returns 0 or an errno.
extern std::function<int(pid_t process, const iovec& to, const iovec& from)> on_direct_copy;

}  // namespace tx::test
