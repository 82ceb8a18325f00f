// Flattens a Python value into a Payload: a manifest, and a region of memory for each distinct
// tensor. rebuild.h does the reverse.
//
// Used under the GIL.
#pragma once

#include <map>

#include "protocol/payload.h"
#include "python/interpreter.h"

namespace tx {

// What a value is flattened for.
enum class Use {
  kSend,      // inline tensors are copied before Python runs again, so they need no holding
  kShare,     // likewise, but the tensors of the shared pool are to be shared
  kPublish,   // every tensor is read later
  kWritable,  // every tensor is read and written later
  kInto,      // every tensor is written later
  kSelect,    // there are no tensors
};

// What must stay alive while the engine uses a payload.
struct References {
  // A tensor of `into`.
  struct Target {
    uint32_t node;
    nb::object given, tensor;  // these differ for the result of tx.at()
    const void* storage;       // identifies a torch tensor's storage; null for other arrays
    const void* data;          // its first element, or null if it is empty
  };

  std::vector<nb::object> objects;
  std::vector<Target> targets;                // in the order of their nodes
  std::map<uint32_t, nb::object> containers;  // those of `into` that are targets, by their nodes

  std::vector<std::pair<size_t, nb::object>> on_gpu;  // a publication's whole GPU tensors, by index
};

// Fills an empty payload. Tensors of up to `inline_bytes` may be marked
// to travel in the head. Throws kBadType, kBadValue or kLimitExceeded, with the path of the
// offending item.
void flatten(nb::handle value, Use use, size_t inline_bytes, Payload& payload,
             References& references);

}  // namespace tx
