// A payload as a message: its head, and the regions that it offers. wire.h gives the head's layout.
//
// describe() and fill() build the head, usually on the caller's thread. From then on it is used
// under the engine's lock. clear() keeps the buffers, so that reusing it allocates nothing.
#pragma once

#include <set>

#include "protocol/payload.h"
#include "protocol/sources.h"

namespace tx {

class OutgoingMessage {
 public:
  // Writes the head up to where the inline bytes start.
  void describe(const Payload& payload, std::string_view tag);
  // Appends the inline bytes, and records the regions of the other tensors. Returns false if a
  // tensor has lost its memory. `in_background` says that Python is running meanwhile, and may free
  // the tensors.
  bool fill(const Payload& payload, bool in_background);
  void clear();

  // Holds the offered tensors where they are now, and completes the head. For a peer on this host
  // that includes their addresses, and adds the shared segments that they lie in to `segments`.
  // Returns false if a tensor has lost its memory.
  bool locate(bool on_this_host, std::set<shared::SegmentPtr>& segments);
  bool intact() const;
  // Returns all the offered regions.
  std::vector<Region> offered() const;
  // Returns those that a Lease frame selects. It has a bit for each offered tensor.
  std::vector<Region> offered(std::string_view bits) const;
  // Returns those that a Pull frame selects. It has a bit for each tensor, inline or not.
  std::vector<Region> select(std::string_view bits) const;
  std::string_view head_after_tag() const { return std::string_view(head).substr(tag_end_); }
  std::shared_ptr<void> keep_alive() const { return keep_alive_.lock(); }
  const FencePtr& fence() const { return fence_; }
  uint64_t inline_size() const { return inline_size_; }
  uint64_t offered_size() const { return size - inline_size_; }
  bool has_offer() const { return offered_size() > 0; }
  // Whether only a transport can move one of its tensors.
  bool needs_lease() const;

  std::string head;
  uint64_t size = 0;  // the bytes of all its tensors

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
  size_t tag_end_ = 0, locations_at_ = 0;  // offsets in the head
};

}  // namespace tx
