#include "base/thread.h"

#include <pthread.h>

#include <cerrno>
#include <csignal>
#include <future>
#include <system_error>

#include "base/bytes.h"
#include "base/fd.h"
#include "base/preflight.h"

namespace tx {
namespace {

constexpr size_t kMemoryBesideStack = 2 * MiB;

size_t stack_size() {
  size_t size = 0;
  if (pthread_attr_t attributes; pthread_attr_init(&attributes) == 0) {
    pthread_attr_getstacksize(&attributes, &size);
    pthread_attr_destroy(&attributes);
  }
  return size;
}

struct SignalsBlocked {
  SignalsBlocked() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
  }
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before, nullptr); }

  sigset_t before;
};

}  // namespace

void claim_thread_local_data() {
  [[maybe_unused]] volatile int in_flight = std::uncaught_exceptions();
  if (thread_local_initializer) thread_local_initializer();
}

std::thread start_thread(const char* name, std::function<void()> body, std::string_view action) {
  require_memory(action, stack_size() + kMemoryBesideStack);
  const SignalsBlocked inherited_by_the_thread;
  std::promise<void> started;
  const std::future<void> has_started = started.get_future();
  try {
    errno = 0;
    std::thread thread([name, body = std::move(body), started = std::move(started)]() mutable {
      pthread_setname_np(pthread_self(), name);
      claim_thread_local_data();
      started.set_value();
      body();
    });
    has_started.wait();
    return thread;
  } catch (const std::system_error&) {
    // pthread_create() also returns EAGAIN if it cannot allocate a stack, but then glibc leaves
    // ENOMEM in errno.
    if (errno == ENOMEM) throw os_error(action);
    throw Error(ErrorCode::kLimitExceeded, "Could not ", action, ": Too many threads. ",
                "Raise the limit on threads (ulimit -u, or the container's pids.max).");
  }
}

}  // namespace tx
