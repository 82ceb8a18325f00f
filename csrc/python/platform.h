// The Platform of a real process: its libraries, its GPUs and its registration cache.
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

HostCache& process_host_cache();

// Makes the tensors on this thread, and finishes the request. False if that would change the
// thread's current device or stream. Used under the GIL.
bool make_outputs_here(Outputs& outputs);

}  // namespace tx
