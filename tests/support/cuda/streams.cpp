#include "streams.h"

#include <signal.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <thread>

namespace stand_in {
namespace {

constexpr useconds_t kDelay = 1000;  // work runs once nothing has been enqueued for this long
constexpr int kMostDelays = 5;       // or after this many such waits
constexpr useconds_t kRetry = 200;   // how often a waiter tries blocked work

struct Schedule {
  std::vector<std::shared_ptr<Stream>> busy;  // the one with the newest work comes first
  uint64_t enqueued = 0;
  std::condition_variable_any has_work;
};
Schedule& schedule = *std::make_unique<Schedule>().release();  // its thread never ends

Position end_of(const std::shared_ptr<Stream>& stream) {
  return {stream, stream->finished + stream->queue.size()};
}

void sleep_unlocked(useconds_t duration) {
  driver.mutex.unlock();
  usleep(duration);
  driver.mutex.lock();
}

// Runs only the work that the position depends on. Returns false if some of that work is blocked.
bool advance_to(const Position& position) {
  while (!reached(position)) {
    Stream& stream = *position.stream;
    const Work& work = stream.queue.front();
    for (const Position& earlier : work.after) {
      if (!advance_to(earlier)) return false;
    }
    if (work.name && driver.held.contains(work.name)) return false;
    try {
      if (work.step && !work.step()) return false;
    } catch (const Error& error) {
      record(work.name, error);
    }
    stream.queue.pop_front();
    ++stream.finished;
    if (stream.queue.empty()) std::erase(schedule.busy, position.stream);
  }
  return true;
}

// The newest work goes first, so that a reader that did not wait overtakes its writer.
void run_streams() {
  std::unique_lock lock(driver.mutex);
  for (;;) {
    while (schedule.busy.empty()) schedule.has_work.wait(lock);
    for (int i = 0; i < kMostDelays; ++i) {
      const uint64_t before = schedule.enqueued;
      sleep_unlocked(kDelay);
      if (schedule.enqueued == before) break;
    }
    for (const auto& stream : std::vector(schedule.busy)) advance_to(end_of(stream));
  }
}

std::shared_ptr<Stream> make_stream(bool blocking) {
  return std::make_shared<Stream>(Stream{&current_context(), blocking});
}

Position observed_end_of(CUstream handle) {
  const auto stream = stream_of(handle);
  forbid_capture(*stream);
  forbid_during_capture();
  return end_of(stream);
}

bool implicitly_synchronize(const Stream& a, const Stream& b) {
  const Stream* legacy = a.context->legacy_stream.get();
  return a.context == b.context && a.blocking && b.blocking && (&a == legacy) != (&b == legacy);
}

}  // namespace

std::shared_ptr<Stream> stream_of(CUstream handle) {
  const bool per_thread = handle == CU_STREAM_PER_THREAD;
  if (handle && handle != CU_STREAM_LEGACY && !per_thread) return find(driver.streams, handle);
  Context& context = current_context();
  auto& stream = per_thread ? context.per_thread_streams[pthread_self()] : context.legacy_stream;
  if (!stream) stream = make_stream(true);
  return stream;
}

Position enqueue(const std::shared_ptr<Stream>& stream, Work work) {
  if (stream->capture) return ++stream->capture->nodes, Position{};
  for (const auto& other : schedule.busy) {
    if (implicitly_synchronize(*stream, *other)) work.after.push_back(end_of(other));
  }
  stream->queue.push_back(std::move(work));
  std::erase(schedule.busy, stream);
  schedule.busy.insert(schedule.busy.begin(), stream);
  ++schedule.enqueued;
  schedule.has_work.notify_one();
  return end_of(stream);
}

void wait_for(Position position) {
  while (!advance_to(position)) sleep_unlocked(kRetry);
}

void synchronize(const Context& context) {
  std::vector<Position> ends;
  for (const auto& stream : schedule.busy) {
    if (stream->context == &context) ends.push_back(end_of(stream));
  }
  for (const Position& end : ends) wait_for(end);
}

bool is_idle(const Context& context) {
  return std::ranges::none_of(schedule.busy, [&](auto& one) { return one->context == &context; });
}

void start_running_streams() {
  sigset_t all, original;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &original);
  std::thread(run_streams).detach();
  pthread_sigmask(SIG_SETMASK, &original, nullptr);
}

extern "C" {

CUresult cuStreamCreate(CUstream* handle, unsigned flags) {
  return call([&] {
    require(flags <= CU_STREAM_NON_BLOCKING, CUDA_ERROR_INVALID_VALUE, "no such flags");
    *handle = add(driver.streams, make_stream(flags != CU_STREAM_NON_BLOCKING));
  });
}

CUresult cuStreamDestroy(CUstream handle) {
  return call([&] { remove(driver.streams, handle); });  // queued work still runs
}

CUresult cuStreamQuery(CUstream handle) {
  return call([&] { require(reached(observed_end_of(handle)), CUDA_ERROR_NOT_READY); });
}

CUresult cuStreamSynchronize(CUstream handle) {
  return call([&] { wait_for(observed_end_of(handle)); });
}

CUresult cuStreamAddCallback(CUstream handle, CUstreamCallback callback, void* data, unsigned) {
  auto step = [=] {
    callback(handle, CUDA_SUCCESS, data);
    return true;
  };
  return call([&] { enqueue(stream_of(handle), {"a callback", step}); });
}

// The function runs on a thread of its own, so that it may take long.
CUresult cuLaunchHostFunc(CUstream handle, CUhostFn function, void* data) {
  auto step = [=, ended = std::shared_ptr<std::atomic<bool>>()]() mutable {
    if (ended) return ended->load();
    ended = std::make_shared<std::atomic<bool>>();
    std::thread([=] { function(data), *ended = true; }).detach();
    return false;
  };
  return call([&] { enqueue(stream_of(handle), {"a host function", step}); });
}

}  // extern "C"
}  // namespace stand_in
