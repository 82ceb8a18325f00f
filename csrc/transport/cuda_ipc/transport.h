// The cuda_ipc Transport, which copies between GPUs of one machine through CUDA IPC.
//
// Registering an allocation exports its IPC handle as the remote key, and attaching the key maps
// the allocation in the reader's process. A read is then a cuMemcpyAsync from that mapping, on a
// stream of the reader's. Within one process no handle is needed.
//
// A handle is opened on the destination tensor's device, whichever device the source is on. So the
// two processes need not number their GPUs alike, and the reader needs no context on the owner's
// GPU. The thread rules are those of transport/transport.h.
#pragma once

#include "transport/transport.h"

namespace tx::cuda_ipc {

// Starts the transport for one GPU. A slow call, which runs on `service`.
TransportPtr start(ServicePtr service, int device);

}  // namespace tx::cuda_ipc
