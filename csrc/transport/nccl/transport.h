// NCCL, which is loaded at run time: a non-blocking communicator of two ranks for each connection.
//
// Each communicator has a thread that makes all of its calls. Before NCCL 2.27 a thread can drive
// only one at a time, and a launch or an abort may wait for the whole device.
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

// A slow call.
TransportPtr start(const Library& library, int device);

}  // namespace tx::nccl
