// Random 128-bit secrets, and a keyed hash with which to prove knowledge of one. Thread-safe.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace tx {

using Secret = std::array<uint64_t, 2>;

Secret random_secret();

// SipHash-2-4 with 128 bits of output: unpredictable to whoever does not know the key.
Secret derive(const Secret& key, std::string_view message);

// Compares in constant time.
inline bool same_secret(const Secret& a, const Secret& b) {
  return ((a[0] ^ b[0]) | (a[1] ^ b[1])) == 0;
}

}  // namespace tx
