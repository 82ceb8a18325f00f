#include "python/worker.h"

#include <future>

#include "base/preflight.h"
#include "base/thread.h"
#include "python/threads.h"

namespace tx {
namespace {

constexpr std::string_view kStartingWorker = "start the thread that wakes event loops";
// Python aborts if it has no memory for a new thread's state.
constexpr size_t kWorkerMemory = 16 * MiB;

struct WorkerStart {
  std::shared_ptr<Session> session;
  nb::object on_events;
  std::promise<void> started = {};
};

// An exception from a log handler, or a lack of memory, must not end the thread.
template <class Work>
void ignoring_errors(Work work) {
  try {
    work();
  } catch (const std::exception&) {
  }
}

void run_worker(void* start) {
  pthread_setname_np(pthread_self(), "tensorxfer");
  claim_thread_local_data();
  const WithGil gil;
  auto [session, on_events, started] = std::move(*static_cast<WorkerStart*>(start));
  started.set_value();
  while (true) {
    std::optional<std::vector<uint64_t>> ended;
    {
      WithoutGil released;
      if (!(ended = session->engine->take_unclaimed())) return;
    }
    for (uint64_t id : *ended) {
      const auto found = session->unsettled.find(id);
      if (found != session->unsettled.end()) ignoring_errors([&found] { found->second->settle(); });
    }
    ignoring_errors([callback = nb::handle(on_events)] { call_python(callback, "__call__", {}); });
  }
}

}  // namespace

void start_worker(std::shared_ptr<Session> session, nb::object on_events) {
  require_memory(kStartingWorker, kWorkerMemory);
  WorkerStart start{std::move(session), std::move(on_events)};
  const std::future<void> started = start.started.get_future();
  if (PyThread_start_new_thread(run_worker, &start) == PYTHREAD_INVALID_THREAD_ID) {
    throw Error(ErrorCode::kLimitExceeded, "Could not ", kStartingWorker,
                ". Raise the limit on threads (ulimit -u, or the container's pids.max), or on "
                "memory (ulimit -v).");
  }
  WithoutGil released;
  started.wait();
}

}  // namespace tx
