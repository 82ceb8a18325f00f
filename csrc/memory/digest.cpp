#include "memory/digest.h"

#include "base/bytes.h"

namespace tx {

DigestJob::DigestJob(std::vector<std::string_view> tensors)
    : tensors_(std::move(tensors)), digests_(tensors_.size()) {
  std::vector<size_t> sizes;
  for (std::string_view tensor : tensors_) sizes.push_back(tensor.size());
  plan(sizes);
}

// A digest is a sum over blocks, each weighted by an odd number that follows from its position.
int DigestJob::copy(std::span<const Piece> slice) {
  constexpr size_t kBlock = 4 * KiB;  // slices are cut at multiples of this
  for (const auto& [item, offset, size] : slice) {
    uint64_t sum = 0;
    for (size_t at = offset; at < offset + size; at += kBlock) {
      sum +=
          std::hash<std::string_view>()(tensors_[item].substr(at, kBlock)) * (at / kBlock * 2 + 1);
    }
    digests_[item] += sum;
  }
  return 0;
}

}  // namespace tx
