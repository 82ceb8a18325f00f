// Copies within this process: from where a tensor's bytes landed to where they belong.
#pragma once

#include "base/copier.h"
#include "memory/region.h"

namespace tx {

// torch's lazy conj and neg views show their memory with a sign changed. These bits say which.
enum Sign : uint8_t { kNegateReal = 1, kNegateImaginary = 2 };

// Flips sign bits in floating-point elements of `itemsize` bytes.
struct SignFlip {
  uint8_t signs = 0;
  uint32_t itemsize = 0;
  bool complex = false;
};

struct Placement {
  struct Target {
    Region region;
    SignFlip flip;
  };

  Region from;
  // A target that is `from` itself, to flip signs in place, comes last.
  std::vector<Target> targets;
};

// Copies and flips part of one tensor. False if one of its regions has moved.
bool place(const Region& from, const Placement::Target& to, size_t offset, size_t size);

class LocalCopy final : public Job {
 public:
  explicit LocalCopy(std::vector<Placement> placements);

 private:
  int copy(std::span<const Piece> slice) override;

  std::vector<Placement> placements_;
};

}  // namespace tx
