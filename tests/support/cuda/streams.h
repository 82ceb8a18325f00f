// Streams that run their work as late, and as far out of order, as CUDA allows. Work runs when
// somebody waits for it, or else after a short delay. Call these under the driver's lock.
#pragma once

#include <optional>
#include <utility>

#include "driver.h"

namespace stand_in {

// Does a piece of work and gives true, or gives false to block its stream and be tried again. It
// runs under the lock. If it throws an Error, that is recorded and the stream goes on.
using Step = std::function<bool()>;

struct Work {
  const char* name;  // for its faults
  Step step;
  std::vector<Mark> after;  // in other streams
};

struct Capture {
  pthread_t thread;
  size_t nodes = 0;
  bool invalidated = false;
};

struct Stream {
  Context* context;
  bool blocking;  // if so, it takes turns with the legacy stream
  std::deque<Work> queue;
  uint64_t finished = 0;
  std::optional<Capture> capture;  // which takes the work that the stream is given
};

// The default streams are those of the current context.
std::shared_ptr<Stream> stream_of(CUstream handle);

// Gives the mark just behind the work.
Mark enqueue(const std::shared_ptr<Stream>& stream, Work work);

inline bool reached(const Mark& mark) {
  return !mark.stream || mark.stream->finished >= mark.count;
}

bool is_idle(const Context& context);

// These let go of the lock while they are blocked.
void wait_for(Mark mark);
void synchronize(const Context& context);

// Each invalidates the capture that it conflicts with, and throws. The second is for a call that
// CUDA takes to be unsafe while any thread captures, unless the caller has relaxed its mode.
void forbid_capture(Stream& stream);
void forbid_during_capture();

void start_running_streams();

}  // namespace stand_in
