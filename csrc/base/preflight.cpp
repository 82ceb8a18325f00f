#include "base/preflight.h"

#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <vector>

#include "base/fd.h"
#include "base/thread.h"

namespace tx {

void require_descriptors(std::string_view action, size_t count) {
  std::vector<Fd> taken(count);
  for (Fd& fd : taken) {
    fd = Fd([] { return eventfd(0, EFD_CLOEXEC); });
    if (!fd) throw os_error(action);
  }
}

void require_memory(std::string_view action, size_t bytes) {
  constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* taken = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, kFlags, -1, 0);
  if (taken == MAP_FAILED) throw os_error(action);
  munmap(taken, bytes);
}

// Each level of the recursion keeps one thread alive while the next level starts another.
void require_threads(std::string_view action, size_t count) {
  if (count == 0) return;
  struct Placeholder {
    ~Placeholder() {
      if (!thread.joinable()) return;
      held.unlock();
      thread.join();
      // A joined thread still counts against the limit until the kernel has removed it.
      while (syscall(SYS_tgkill, getpid(), id, 0) == 0) usleep(50);
    }

    std::mutex mutex;
    std::unique_lock<std::mutex> held{mutex};
    std::thread thread;
    long id = 0;
  } one;
  auto wait_for_release = [&one] {
    one.id = syscall(SYS_gettid);
    std::lock_guard until_released(one.mutex);
  };
  one.thread = start_thread("tx-preflight", wait_for_release, action);
  require_threads(action, count - 1);
}

}  // namespace tx
