// The thread that runs Python code for one endpoint, since the engine's own threads never take the
// GIL.
//
// When a transfer ends with nobody waiting for it, this thread drops its tensors and wakes the
// event loops that await it. It also writes the log. It is not started through `threading`, whose
// threads gevent and eventlet replace with coroutines.
//
// Used under the GIL.
#pragma once

#include "python/operation.h"

namespace tx {

// Starts the thread, which calls `on_events` each time it wakes, and ends when the engine has
// closed. Throws kLimitExceeded.
void start_worker(std::shared_ptr<Session> session, nb::object on_events);

}  // namespace tx
