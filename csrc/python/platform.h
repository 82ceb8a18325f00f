// Implements the protocol's Platform for a real process: starts transport libraries, makes GPU
// tensors in Python, and provides the registration cache.
//
// A Platform is used under its engine's lock, and does its Python work on the threads of threads.h.
#pragma once

#include "protocol/transports.h"
#include "python/interpreter.h"

namespace tx {

// What tensorxfer.backends._registry.start_transport() returns.
struct StartedTransport {
  TransportPtr transport;
};

// `host` is where the endpoint listens.
std::unique_ptr<Platform> make_platform(std::string host);

// The cache of host memory registrations that all of this process's endpoints share.
HostCache& process_host_cache();

// Makes the tensors on this thread, and finishes the request. Returns false, and does nothing, if
// that would change the thread's current device or stream. Used under the GIL.
bool make_outputs_here(Outputs& outputs);

}  // namespace tx
