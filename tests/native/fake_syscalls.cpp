#include "fake_syscalls.h"

#include <sched.h>

#include <cerrno>
#include <cstring>
#include <span>

std::function<int(pid_t, const iovec&, const iovec&)> tx::test::on_direct_copy;

// The linker's --wrap option redirects the core's system calls to these functions. See targets.mk.
extern "C" {

ssize_t __wrap_process_vm_readv(pid_t process, const iovec* to, size_t count, const iovec* from,
                                size_t, unsigned long) {
  ssize_t copied = 0;
  iovec source{};
  for (iovec destination : std::span(to, count)) {
    while (destination.iov_len > 0) {
      if (source.iov_len == 0) source = *from++;
      const size_t size = std::min(source.iov_len, destination.iov_len);
      errno =
          tx::test::on_direct_copy(process, {destination.iov_base, size}, {source.iov_base, size});
      if (errno) return -1;
      for (iovec* side : {&source, &destination}) {
        *side = {static_cast<char*>(side->iov_base) + size, side->iov_len - size};
      }
      copied += size;
    }
  }
  return copied;
}

// Gives the same secrets on every run, so that the handshake proofs in a saved fuzzer input stay
// valid. Every "random" byte is 'S', which the fuzzer's scripted peer and seeds rely on.
ssize_t __wrap_getrandom(void* bytes, size_t size, unsigned) {
  std::memset(bytes, 'S', size);
  return size;
}

// Reports one core, so that the Copier starts no threads.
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
