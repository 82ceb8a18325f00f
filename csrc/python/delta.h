// Defines the part of tensorxfer._core with which tensorxfer.weights makes and applies deltas.
//
// Used under the GIL.
#pragma once

#include "python/interpreter.h"

namespace tx {

void bind_deltas(nb::module_& module);

}  // namespace tx
