// Pairs the tensors of a message with those of `into`, before a byte is written.
#pragma once

#include <vector>

#include "protocol/manifest.h"

namespace tx {

struct Pair {
  uint32_t message_node;
  uint32_t into_node;
};

// Equal for equal keys, in whichever manifest they stand.
std::string identity_of(const Manifest& manifest, uint32_t key);
std::string identity_of(int64_t key);

// The pairs, in the message's order. Dicts match by key, whatever their order or type; lists and
// tuples match each other; any plain leaf matches any other. Throws kMismatch.
std::vector<Pair> pair_up(const Manifest& message, const Manifest& into);

}  // namespace tx
