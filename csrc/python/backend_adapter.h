// Adapts a third party's tensorxfer.Backend, which is a Python object, to the Transport interface.
//
// Every call of the backend is made on the backend thread: see backend_service() in threads.h.
#pragma once

#include "python/interpreter.h"
#include "transport/transport.h"

namespace tx {

// Must be called on the backend thread, under the GIL.
TransportPtr adapt_backend(nb::object backend, bool reaches_gpus);

}  // namespace tx
