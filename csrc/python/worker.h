// The thread of an endpoint that runs Python for it. The engine's own threads never take the GIL.
//
// When a transfer ends with nobody waiting for it, this thread drops its tensors and wakes the
// event loops that await it. It also writes the log. It is not started through `threading`, which
// gevent and eventlet replace with coroutines.
#pragma once

#include "python/operation.h"

namespace tx {

// Used under the GIL. The thread ends when the engine has closed. Throws kLimitExceeded.
void start_worker(std::shared_ptr<Session> session, nb::object on_events);

}  // namespace tx
