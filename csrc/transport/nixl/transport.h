// NIXL, through the C library in its wheel, which is loaded at run time. Each worker is an agent,
// and peers read from the first. A push is a run of notifications, the only messages that NIXL has.
// A failure throws kOther, with what was being done and what UCX logged.
#pragma once

#include "transport/common/ucx_workers.h"
#include "transport/nixl/api.h"

namespace tx::nixl {

struct Library {
  // Throws kBackendUnavailable.
  explicit Library(const std::string& path);

  // A slow call.
  std::vector<std::string> plugins() const;

  Api api;
};

// A slow call.
TransportPtr start(const Library& library, const std::string& plugin,
                   const std::map<std::string, std::string>& parameters, size_t workers,
                   uint8_t read_methods);

}  // namespace tx::nixl
