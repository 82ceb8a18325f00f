// The implementation of Gpus (memory/gpus.h) on the CUDA driver. Thread-safe.
#pragma once

#include "memory/gpus.h"

namespace tx::cuda {

Gpus& gpus();

}  // namespace tx::cuda
