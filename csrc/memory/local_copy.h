// Copies within this process: from where a tensor's bytes arrived to their final destinations,
// flipping signs on the way where needed. Thread-safe.
#pragma once

#include "base/copier.h"
#include "memory/region.h"

namespace tx {

// torch's lazy conj and neg views read their memory with a sign flipped. These bits say which sign.
enum Sign : uint8_t { kNegateReal = 1, kNegateImaginary = 2 };

// Flips sign bits in floating-point elements of `itemsize` bytes.
struct SignFlip {
  uint8_t signs = 0;
  uint32_t itemsize = 0;
  bool complex = false;
};

// One tensor's bytes, and the destinations that they are copied to.
struct Placement {
  struct Target {
    Region region;
    SignFlip flip;
  };

  Region from;
  // A target that is `from` itself, to flip signs in place, comes last.
  std::vector<Target> targets;
};

// Copies a byte range of one tensor's packed form, and flips its signs. Returns false if the memory
// of either region has moved.
bool place(const Region& from, const Placement::Target& to, size_t offset, size_t size);

class LocalCopy final : public Job {
 public:
  explicit LocalCopy(std::vector<Placement> placements);

 private:
  int copy(std::span<const Piece> slice) override;

  std::vector<Placement> placements_;
};

}  // namespace tx
