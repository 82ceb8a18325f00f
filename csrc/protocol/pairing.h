// Pairs the tensors of a message with those of `into`, before a byte is written.
//
// These are pure functions, which any thread may call.
#pragma once

#include <optional>
#include <vector>

#include "protocol/manifest.h"

namespace tx {

struct Pair {
  uint32_t message_node;
  uint32_t into_node;
};

// Returns a string that is the same for equal dict keys, even from different manifests. The key is
// given as the index of its node.
std::string canonical_key(const Manifest& manifest, uint32_t key);
// Returns the integer that the key equals, if there is one.
std::optional<int64_t> integer_key(const Manifest& manifest, uint32_t key);

// Returns the pairs, in the message's order. Dicts match by key, whatever their order or type;
// lists and tuples match each other; any plain leaf matches any other, and a kCustom node that
// holds no tensor counts as one. Throws kMismatch, which calls `into` by `name`.
std::vector<Pair> pair_up(const Manifest& message, const Manifest& into, const char* name);
// Likewise, for the containers of `into` that are targets. Outer ones come first.
std::vector<Pair> pair_up_containers(const Manifest& message, const Manifest& into);

}  // namespace tx
