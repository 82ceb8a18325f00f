#include "base/fd.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <memory>
#include <mutex>
#include <system_error>
#include <unordered_set>

namespace tx {
namespace {

constexpr int kSizeSeals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;

struct Registry {
  std::mutex mutex;
  std::unordered_set<int> open;
  unsigned generation = 0;
};

// Never destroyed: threads may still close descriptors while the process exits.
Registry& registry = *std::make_unique<Registry>().release();

void close_all_in_child() {
  for (int fd : registry.open) ::close(fd);
  registry.open.clear();
  ++registry.generation;
  registry.mutex.unlock();
}

[[maybe_unused]] const int close_on_fork = pthread_atfork(
    [] { registry.mutex.lock(); }, [] { registry.mutex.unlock(); }, close_all_in_child);

}  // namespace

Fd::Fd(const std::function<int()>& open) {
  std::lock_guard lock(registry.mutex);
  fd_ = open();
  if (fd_ >= 0) registry.open.insert(fd_);
}

Fd::~Fd() {
  if (fd_ < 0) return;
  int saved = errno;
  std::lock_guard lock(registry.mutex);
  if (registry.open.erase(fd_)) ::close(fd_);
  errno = saved;
}

bool seal_size(int memfd) { return fcntl(memfd, F_ADD_SEALS, kSizeSeals) == 0; }

bool is_size_sealed(const Fd& memfd) {
  const int seals = fcntl(memfd.get(), F_GET_SEALS);
  return seals >= 0 && (seals & kSizeSeals) == kSizeSeals;
}

unsigned fork_generation() { return registry.generation; }

Error os_error(std::string_view action, int code) {
  std::string what = concat("Could not ", action, ": ", std::generic_category().message(code), ".");
  switch (code) {
    case EMFILE:
    case ENFILE:
      return Error(ErrorCode::kLimitExceeded, what, " Raise the limit on open files (ulimit -n).");
    case ENOMEM:
    case ENOBUFS:
      return Error(ErrorCode::kLimitExceeded, what,
                   " Free memory, or raise its limit (ulimit -v).");
    default:
      return Error(ErrorCode::kOther, what);
  }
}

}  // namespace tx
