// Defines the part of tensorxfer._core with which Python starts transports, asks about GPUs, and
// drives a transport directly for the conformance suite.
//
// Used under the GIL.
#pragma once

#include "python/interpreter.h"

namespace tx {

void bind_transports(nb::module_& module);

}  // namespace tx
