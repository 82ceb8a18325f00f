// The nixl Transport, which moves bytes with NIXL's one-sided reads.
//
// It uses the C library in NIXL's wheel, loaded at run time. Each worker (see common/ucx_workers.h)
// is a NIXL agent, and peers read from the first agent. A remote key holds that agent's metadata
// for one registration, and a batch is posted as transfer requests. Where UCX has no true one-sided
// read, the owner pushes the bytes as notifications, the only messages that NIXL has.
//
// A failure throws kOther, with what was being done and what UCX logged. The thread rules are those
// of transport/transport.h.
#pragma once

#include "transport/common/ucx_workers.h"
#include "transport/nixl/api.h"

namespace tx::nixl {

struct Library {
  // Throws kBackendUnavailable.
  explicit Library(const std::string& path);

  // The names of the available plug-ins. A slow call.
  std::vector<std::string> plugins() const;

  Api api;
};

// Starts the transport, with `workers` agents that each use `plugin` with these `parameters`.
// `read_methods` is a set of ucx::ReadMethod bits. A slow call.
TransportPtr start(const Library& library, const std::string& plugin,
                   const std::map<std::string, std::string>& parameters, size_t workers,
                   uint8_t read_methods);

}  // namespace tx::nixl
