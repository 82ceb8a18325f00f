// CUDA IPC: the reader maps the owner's allocation, and its own GPU copies from there.
//
// A handle is opened on the device that the tensor lands on, whichever one it lies on. So the two
// processes need not number their GPUs alike, and the reader needs no context on the owner's.
#pragma once

#include "transport/transport.h"

namespace tx::cuda_ipc {

// A slow call, on `service`.
TransportPtr start(ServicePtr service, int device);

}  // namespace tx::cuda_ipc
