#include "seams.h"

#include <sched.h>

#include <cerrno>
#include <cstring>

std::function<int(pid_t, const iovec&, const iovec&)> tx::test::on_direct_copy;

// The linker's --wrap leads the core's system calls here.
extern "C" {

ssize_t __wrap_process_vm_readv(pid_t process, const iovec* to, size_t count, const iovec* from,
                                size_t, unsigned long) {
  ssize_t copied = 0;
  for (size_t i = 0; i < count; copied += to[i++].iov_len) {
    if ((errno = tx::test::on_direct_copy(process, to[i], from[i]))) return -1;
  }
  return copied;
}

// The same secrets on every run, so that a saved input's proofs stay valid.
ssize_t __wrap_getrandom(void* bytes, size_t size, unsigned) {
  std::memset(bytes, 'S', size);
  return size;
}

// One core, so that the copier starts no threads.
int __wrap_sched_getaffinity(pid_t, size_t size, cpu_set_t* cores) {
  CPU_ZERO_S(size, cores);
  CPU_SET_S(0, size, cores);
  return 0;
}

const char* __asan_default_options() {
  return "handle_abort=1:quarantine_size_mb=32:malloc_context_size=8";
}
const char* __ubsan_default_options() { return "print_stacktrace=1"; }
}
