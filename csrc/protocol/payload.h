// A flattened value: its manifest, and the memory of each of its tensors.
//
// A payload owns none of that memory. Whoever flattened the value keeps the tensors alive.
// It is built under the GIL, and then used under the engine's lock.
#pragma once

#include <string>
#include <vector>

#include "memory/gpus.h"
#include "protocol/manifest.h"

namespace tx {

struct Payload {
  Manifest manifest;
  std::vector<Region> regions;      // for each tensor
  std::vector<uint64_t> locations;  // for each tensor: one of the kLocation words in wire.h
  std::weak_ptr<void> keep_alive;   // lets a lease keep the tensors alive after the transfer
  FencePtr fence;  // passes when the caller's streams have finished their work on the tensors

  // Keeps the capacity of its vectors.
  void clear() {
    manifest.clear();
    regions.clear();
    locations.clear();
    keep_alive.reset();
    fence.reset();
  }
};

}  // namespace tx
