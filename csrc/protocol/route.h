// The routes that a link can have, and how many of a message's bytes took which route.
// These are plain values.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "base/bytes.h"

namespace tx {

enum class LinkRoute : uint8_t { kShm, kTcp };

constexpr std::array kLinkRouteNames = {"shm", "tcp"};
// Counts the bytes that did not move, since the receiver got the sender's own memory.
constexpr const char* kSharedRoute = "shared";

// How many of a message's bytes each transport has carried.
using BytesByTransport = std::vector<std::pair<std::string, uint64_t>>;

// The body of an Ack.
inline std::string encode(const BytesByTransport& bytes_by_transport) {
  std::string encoded;
  for (const auto& [transport, bytes] : bytes_by_transport)
    Writer(encoded).text(transport).put(bytes);
  return encoded;
}

inline BytesByTransport decode_bytes_by_transport(std::string_view encoded, uint64_t offered) {
  constexpr size_t kLongest = 1 * KiB;
  require(encoded.size() <= kLongest, "an acknowledgement is too long");
  BytesByTransport bytes_by_transport;
  for (Reader in(encoded); !in.rest().empty();) {
    const std::string_view transport = in.text();
    const auto bytes = in.get<uint64_t>();
    require(bytes <= offered, "more was carried than offered");
    offered -= bytes;
    bytes_by_transport.emplace_back(transport, bytes);
  }
  return bytes_by_transport;
}

// The bytes of a message by route. The link carried all that the transports did not.
struct BytesByRoute {
  LinkRoute route{};
  uint64_t link_bytes = 0;
  BytesByTransport transports = {};

  static BytesByRoute of(LinkRoute route, uint64_t size, BytesByTransport transports) {
    for (const auto& [transport, bytes] : transports) size -= bytes;
    return {route, size, std::move(transports)};
  }

  uint64_t total() const {
    uint64_t total = link_bytes;
    for (const auto& [transport, bytes] : transports) total += bytes;
    return total;
  }
};

constexpr const char* name_of(LinkRoute route) { return kLinkRouteNames[size_t(route)]; }

}  // namespace tx
