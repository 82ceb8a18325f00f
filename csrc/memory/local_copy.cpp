#include "memory/local_copy.h"

#include <algorithm>

#include "base/bytes.h"

namespace tx {
namespace {

void flip_signs(std::byte* elements, size_t size, SignFlip flip) {
  auto flip_byte = [&](size_t first) {
    for (size_t i = first; i < size; i += flip.itemsize) elements[i] ^= std::byte{0x80};
  };
  if (flip.signs & kNegateReal) flip_byte((flip.complex ? flip.itemsize / 2 : flip.itemsize) - 1);
  if (flip.signs & kNegateImaginary) flip_byte(flip.itemsize - 1);
}

}  // namespace

bool place(const Region& from, const Placement::Target& to, size_t offset, size_t size) {
  if (!from.intact() || !to.region.intact()) return false;
  if (!to.flip.signs) {
    copy_between(from.view, to.region.view, offset, size);
    return true;
  }
  std::byte scratch[16 * KiB];
  for (size_t end = offset + size; offset < end; offset += sizeof scratch) {
    size_t step = std::min(sizeof scratch, end - offset);
    pack(from.view, offset, step, scratch);
    flip_signs(scratch, step, to.flip);
    unpack(scratch, to.region.view, offset, step);
  }
  return true;
}

LocalCopy::LocalCopy(std::vector<Placement> placements) : placements_(std::move(placements)) {
  std::vector<size_t> sizes;
  for (const Placement& placement : placements_) sizes.push_back(placement.from.view.size);
  plan(sizes);
}

int LocalCopy::copy(std::span<const Piece> slice) {
  for (auto [item, offset, size] : slice) {
    for (const Placement::Target& target : placements_[item].targets) {
      if (!place(placements_[item].from, target, offset, size)) return EFAULT;
    }
  }
  return 0;
}

}  // namespace tx
