// The process's GPUs, as the protocol sees them.
#pragma once

#include "memory/gpus.h"

namespace tx::cuda {

Gpus& gpus();

}  // namespace tx::cuda
