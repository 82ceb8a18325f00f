// A flattened value, and the head that announces it.
#pragma once

#include <string>
#include <vector>

#include "memory/gpus.h"
#include "protocol/manifest.h"

namespace tx {

// It owns none of the memory: whoever flattened the value keeps that alive.
struct Payload {
  Manifest manifest;
  std::vector<Region> regions;      // one for each tensor,
  std::vector<uint64_t> locations;  // and kLocationInline, kLocationOffered or kLocationFenced
  std::weak_ptr<void> keep_alive;   // lets a lease keep that memory alive for longer
  FencePtr fence;                   // behind the work that the caller has queued for that memory

  void clear();
};

// A payload as a message. Both keep their buffers when cleared, so they are cheap to use again.
class OutgoingMessage {
 public:
  // Writes the head as far as the inline bytes.
  void describe(const Payload& payload, std::string_view tag);
  // Adds the inline bytes, and notes where the other tensors are. False if one has lost its memory.
  // `in_background`: their owner is running, and may free them meanwhile.
  bool fill(const Payload& payload, bool in_background);
  void clear();

  // Finds the offered tensors where they are now and, for a peer that can read them there, writes
  // their addresses into the head. False if one has lost its memory.
  bool locate(bool with_addresses);
  bool intact() const;
  // The regions on offer; those that a Lease frame's bits select, of which there is one for each
  // of these; and those that a Pull frame's do, which has one for each tensor.
  std::vector<Region> offered() const;
  std::vector<Region> offered(std::string_view bits) const;
  std::vector<Region> select(std::string_view bits) const;
  std::shared_ptr<void> keep_alive() const { return keep_alive_.lock(); }
  const FencePtr& fence() const { return fence_; }
  uint64_t inline_size() const { return inline_size_; }
  uint64_t offered_size() const { return size - inline_size_; }
  bool has_offer() const { return offered_size() > 0; }
  // Whether some of it cannot be pulled, or copied directly.
  bool needs_lease() const;

  std::string head;
  uint64_t size = 0;  // of all its tensors

 private:
  struct Offered {
    size_t index;
    Region region;
    bool needs_lease;
  };

  std::vector<Offered> offered_;
  std::weak_ptr<void> keep_alive_;
  FencePtr fence_;
  uint64_t inline_size_ = 0;
  size_t tensor_count_ = 0;
  size_t locations_at_ = 0;
};

}  // namespace tx
