// A third party's tensorxfer.Backend as a Transport. The backend service makes all of its calls.
#pragma once

#include "python/interpreter.h"
#include "transport/transport.h"

namespace tx {

// Used under the GIL, on the backend service.
TransportPtr adapt_backend(nb::object backend, bool reaches_gpus);

}  // namespace tx
