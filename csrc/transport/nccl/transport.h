// The nccl Transport, which moves bytes between GPUs with ncclSend and ncclRecv.
//
// NCCL is loaded at run time. Each connection is a non-blocking communicator of two ranks, and its
// address is the ncclUniqueId. A batch is one group of sends at the owner and one group of receives
// at the reader (Mode::kMatchedPush). GPU memory needs no registration.
//
// Each communicator has a thread that makes all of its calls, because before NCCL 2.27 a thread can
// drive only one communicator at a time, and a launch or an abort may wait for the whole device.
// Otherwise the thread rules are those of transport/transport.h.
#pragma once

#include "transport/nccl/api.h"
#include "transport/transport.h"

namespace tx::nccl {

struct Library {
  // Throws kBackendUnavailable.
  explicit Library(const std::string& path);

  // Throws kOther, with the name of the call and NCCL's reason.
  void check(const char* call, Result result) const;

  Api api;
  int version = 0;
};

// Starts the transport for one GPU. A slow call.
TransportPtr start(const Library& library, int device);

}  // namespace tx::nccl
