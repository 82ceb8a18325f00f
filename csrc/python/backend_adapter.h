// A third party's tensorxfer.Backend as a Transport. The backend service makes all of its calls.
#pragma once

#include "transport/transport.h"
#include "values/python.h"

namespace tx {

// Used under the GIL, on the backend service.
TransportPtr adapt_backend(nb::object backend, bool reaches_gpus);

}  // namespace tx
