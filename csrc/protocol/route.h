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

// How many of a message's bytes each backend has carried.
using BytesByBackend = std::vector<std::pair<std::string, uint64_t>>;

// The body of an Ack.
inline std::string encode(const BytesByBackend& bytes_by_backend) {
  std::string encoded;
  for (const auto& [backend, bytes] : bytes_by_backend) Writer(encoded).text(backend).put(bytes);
  return encoded;
}

inline BytesByBackend decode_bytes_by_backend(std::string_view encoded, uint64_t offered) {
  constexpr size_t kLongest = 1 * KiB;
  require(encoded.size() <= kLongest, "an acknowledgement is too long");
  BytesByBackend bytes_by_backend;
  for (Reader in(encoded); !in.rest().empty();) {
    const std::string_view backend = in.text();
    const auto bytes = in.get<uint64_t>();
    require(bytes <= offered, "more was carried than offered");
    offered -= bytes;
    bytes_by_backend.emplace_back(backend, bytes);
  }
  return bytes_by_backend;
}

// The bytes of a message by route. The link carried all that the backends did not.
struct BytesByRoute {
  LinkRoute route{};
  uint64_t link_bytes = 0;
  BytesByBackend backends = {};

  static BytesByRoute of(LinkRoute route, uint64_t size, BytesByBackend backends) {
    for (const auto& [backend, bytes] : backends) size -= bytes;
    return {route, size, std::move(backends)};
  }
};

constexpr const char* name_of(LinkRoute route) { return kLinkRouteNames[size_t(route)]; }

}  // namespace tx
