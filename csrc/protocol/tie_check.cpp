#include "protocol/tie_check.h"

namespace tx {
namespace {

constexpr uint64_t kSmallestRound = 256 * KiB;  // each round costs a round trip

}  // namespace

TieCheck::TieCheck(const Manifest& message, const Binding& binding)
    : message_(message), binding_(binding), round_size_(kSmallestRound) {
  for (const auto& [first, second] : binding.conflicts()) {
    for (size_t tensor : {binding.tensor_of(first), binding.tensor_of(second)}) {
      if (digests_.emplace(tensor, 0).second) tensors_.push_back(tensor);
      round_size_ = std::max(round_size_, message.tensors[tensor].size);
    }
  }
  start_round();
}

void TieCheck::start_round() {
  begin_ = end_;
  for (uint64_t size = 0; end_ < tensors_.size(); ++end_) {
    if ((size += message_.tensors[tensors_[end_]].size) > round_size_) break;
  }
}

void TieCheck::end_round(const DigestJob& job) {
  for (size_t i = 0; i < round().size(); ++i) digests_[round()[i]] = job.digest_of(i);
  start_round();
  if (!round().empty()) return;
  binding_.check_conflicts([&](size_t a, size_t b) { return digests_[a] == digests_[b]; });
}

}  // namespace tx
