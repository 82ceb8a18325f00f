// From a Python value to a Payload.
#pragma once

#include "protocol/payload.h"
#include "python/interpreter.h"

namespace tx {

enum class Use {
  kSend,     // inline tensors are copied before Python runs again, so they need no holding
  kPublish,  // every tensor is read later
  kInto,     // every tensor is written later
  kSelect,   // there are no tensors
};

// What must stay alive while the engine uses a payload.
struct References {
  struct Target {
    uint32_t node;
    nb::object tensor;
    const void* storage;  // of a torch tensor, to tell it from another; else null
    const void* data;     // null if it is empty
  };

  std::vector<nb::object> objects;
  std::vector<Target> targets;  // of `into`, by node
  nb::object tensordicts;       // `into` itself, if it holds any

  std::vector<std::pair<size_t, nb::object>> on_gpu;  // of a publication, with their indices
};

// Fills an empty payload. Throws kBadType, kBadValue or kLimitExceeded, naming the path.
void flatten(nb::handle value, Use use, size_t inline_bytes, Payload& payload,
             References& references);

}  // namespace tx
