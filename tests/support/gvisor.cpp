// Preloaded into a test's process, this makes Linux answer some calls as gVisor does. Each variable
// turns on one behaviour, and is set through ctypes.
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <csignal>
#include <cstring>

extern "C" {

int own_credentials = 0;    // SO_PEERCRED gives the caller's process id
int empty_tcp_info = 0;     // TCP_INFO gives zeros
int ignored_timers = 0;     // the keepalive timers and TCP_USER_TIMEOUT are accepted and ignored
int stop_before_probe = 0;  // not gVisor's: the next process_vm_readv first stops the process

int getsockopt(int fd, int level, int name, void* value, socklen_t* size) noexcept {
  if (syscall(SYS_getsockopt, fd, level, name, value, size)) return -1;
  if (own_credentials && level == SOL_SOCKET && name == SO_PEERCRED) {
    static_cast<ucred*>(value)->pid = getpid();
  }
  if (empty_tcp_info && level == IPPROTO_TCP && name == TCP_INFO) std::memset(value, 0, *size);
  return 0;
}

int setsockopt(int fd, int level, int name, const void* value, socklen_t size) noexcept {
  const bool timer = name == TCP_KEEPIDLE || name == TCP_KEEPINTVL || name == TCP_KEEPCNT ||
                     name == TCP_USER_TIMEOUT;
  if (ignored_timers && level == IPPROTO_TCP && timer) return 0;
  return syscall(SYS_setsockopt, fd, level, name, value, size);
}

ssize_t process_vm_readv(pid_t process, const iovec* local, unsigned long local_count,
                         const iovec* remote, unsigned long remote_count,
                         unsigned long flags) noexcept {
  if (stop_before_probe) {
    stop_before_probe = 0;
    raise(SIGSTOP);
  }
  return syscall(SYS_process_vm_readv, process, local, local_count, remote, remote_count, flags);
}

}  // extern "C"
