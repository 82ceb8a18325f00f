// The native tests' only source of randomness. A seed gives the same numbers on every machine.
// Not thread-safe.
#pragma once

#include <bit>
#include <cstdint>
#include <initializer_list>
#include <iterator>

namespace tx::test {

class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  uint64_t next() {  // SplitMix64
    uint64_t bits = state_ += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
  }

  uint64_t below(uint64_t limit) { return next() % limit; }
  // True with probability 1 / `odds`, and never if `odds` is 0. Every variable named `odds` in
  // these tests is an argument for this method.
  bool one_in(uint64_t odds) { return odds > 0 && below(odds) == 0; }
  // From 1 to `most`, with each order of magnitude as likely as any other.
  uint64_t log_uniform(uint64_t most) { return 1 + below(most >> below(std::bit_width(most))); }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[below(choices.size())];
  }

  template <class Range>
  auto& pick_from(Range& choices) {
    return *std::next(choices.begin(), below(choices.size()));
  }

 private:
  uint64_t state_;
};

}  // namespace tx::test
