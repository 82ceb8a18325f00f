// A flattened value: its manifest, and the memory of each of its tensors.
//
// A payload owns none of that memory. Whoever flattened the value keeps the tensors alive.
// It is built under the GIL, and then used under the engine's lock.
#pragma once

#include <string>
#include <vector>

#include "memory/gpus.h"
#include "protocol/manifest.h"
#include "protocol/wire.h"

namespace tx {

// Decides which tensors of one message travel inline.
class Inlining {
 public:
  explicit Inlining(size_t largest) : largest_(largest), left_(std::max(kPerMessage, largest)) {}

  // Returns one of the kLocation words for the message's next tensor. `fenced` says that it is
  // pinned, and that a stream may still be writing it.
  uint64_t location_for(const Region& region, bool fenced) {
    const size_t size = region.view.size;
    size_t& left = size <= kLargestTiny ? tiny_left_ : left_;
    if (size > (region.on_gpu() || fenced ? 0 : std::min(largest_, left))) {
      return fenced ? kLocationFenced : kLocationOffered;
    }
    left -= size;
    return kLocationInline;
  }

 private:
  // A head is copied whole, twice, and cannot be pipelined. So once a message has this many inline
  // bytes, its remaining small tensors are offered.
  static constexpr size_t kPerMessage = 256 * KiB;
  // Tiny tensors have an allowance of their own, since offering one costs more than copying it.
  static constexpr size_t kLargestTiny = 256, kTinyPerMessage = 64 * MiB;

  const size_t largest_;
  size_t left_, tiny_left_ = kTinyPerMessage;
};

struct Payload {
  Manifest manifest;
  std::vector<Region> regions;      // for each tensor
  std::vector<uint64_t> locations;  // for each tensor: one of the kLocation words in wire.h
  std::weak_ptr<void> keep_alive;   // lets a lease keep the tensors alive after the transfer
  FencePtr fence;  // passes when the caller's streams have finished their work on the tensors
  size_t inline_bytes = 0;  // the largest tensor that may travel inline
  bool writable = false;    // it is a publication that peers may write to
  uint64_t watermark = 0;   // of a publication: see sender.h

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
