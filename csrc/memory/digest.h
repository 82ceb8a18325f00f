// Computes a 64-bit digest of each of some tensors in host memory. Equal tensors have equal
// digests, however the job is cut into slices. It is not cryptographic. Thread-safe.
#pragma once

#include <string_view>

#include "base/copier.h"

namespace tx {

class DigestJob final : public Job {
 public:
  explicit DigestJob(std::vector<std::string_view> tensors);

  // Valid once the job is complete.
  uint64_t digest_of(size_t tensor) const { return digests_[tensor]; }

 private:
  int copy(std::span<const Piece> slice) override;

  const std::vector<std::string_view> tensors_;
  std::vector<std::atomic<uint64_t>> digests_;
};

}  // namespace tx
