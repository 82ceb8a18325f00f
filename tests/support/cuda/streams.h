// Streams that run their work as late, and as far out of order, as CUDA allows. Work runs when
// a caller waits for it, or else after a short delay. Call these under the driver's lock.
#pragma once

#include <optional>
#include <utility>

#include "driver.h"

namespace stand_in {

// Does a work item and returns true, or returns false to block the stream and be retried. It runs
// under the lock. If it throws an Error, the error is recorded and the stream continues.
using Step = std::function<bool()>;

struct Work {
  const char* name;  // names the work in violations and in holds
  Step step;
  std::vector<Position> after;  // in other streams
};

struct Capture {
  pthread_t thread;
  size_t nodes = 0;
  bool invalidated = false;
};

struct Stream {
  Context* context;
  bool blocking;  // whether it synchronizes with the legacy stream
  std::deque<Work> queue;
  uint64_t finished = 0;
  std::optional<Capture> capture;  // while set, new work is captured and does not run
};

// The default streams are those of the current context.
std::shared_ptr<Stream> stream_of(CUstream handle);

// Returns the position just after the work.
Position enqueue(const std::shared_ptr<Stream>& stream, Work work);

inline bool reached(const Position& position) {
  return !position.stream || position.stream->finished >= position.count;
}

bool is_idle(const Context& context);

// These release the lock while they are blocked.
void wait_for(Position position);
void synchronize(const Context& context);

// Each invalidates the capture that it conflicts with, and throws. `forbid_during_capture` is for a
// call that CUDA deems unsafe while any thread captures, unless the caller has relaxed its mode.
void forbid_capture(Stream& stream);
void forbid_during_capture();

void start_running_streams();

}  // namespace stand_in
