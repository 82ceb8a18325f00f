// Checks that a message has equal values for the tied tensors of `into`, before any is written.
//
// The values are read in rounds, into one temporary of about the size of the largest, and only
// their digests are kept. If those agree, the whole message can be received in place.
//
// No I/O, clock or thread. Used under the engine's lock.
#pragma once

#include "memory/digest.h"
#include "protocol/binding.h"

namespace tx {

class TieCheck {
 public:
  TieCheck(const Manifest& message, const Binding& binding);

  // The message's tensors to read now. It is empty once all have been read.
  std::span<const size_t> round() const { return {tensors_.data() + begin_, end_ - begin_}; }
  // No round has more bytes than this.
  uint64_t round_size() const { return round_size_; }
  // Takes the digests of the round's tensors, and starts the next round. After the last round it
  // throws kMismatch, unless the values are equal.
  void end_round(const DigestJob& job);

 private:
  void start_round();

  const Manifest& message_;
  const Binding& binding_;
  std::vector<size_t> tensors_;
  std::map<size_t, uint64_t> digests_;  // by tensor
  uint64_t round_size_;
  size_t begin_ = 0, end_ = 0;  // the round, within `tensors_`
};

}  // namespace tx
