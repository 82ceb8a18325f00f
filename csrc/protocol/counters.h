// The counters that stats() reports for an endpoint, and again for each of its peers.
// Used under the engine's lock.
#pragma once

#include <map>

#include "protocol/route.h"

namespace tx {

struct Counters {
  struct ByRoute {
    static constexpr size_t kMaxTransports = 64;  // peers choose these names, so they are bounded

    void add(const BytesByRoute& bytes_by_route) {
      links[size_t(bytes_by_route.route)] += bytes_by_route.link_bytes;
      for (const auto& [transport, bytes] : bytes_by_route.transports) {
        if (transports.size() < kMaxTransports || transports.contains(transport))
          transports[transport] += bytes;
      }
    }

    std::array<uint64_t, kLinkRouteNames.size()> links{};
    std::map<std::string, uint64_t> transports;
  };

  uint64_t messages_sent = 0, messages_received = 0, fetches = 0, fetches_served = 0;
  uint64_t writes = 0, writes_served = 0, failures = 0;
  ByRoute bytes_sent{}, bytes_received{};
};

}  // namespace tx
