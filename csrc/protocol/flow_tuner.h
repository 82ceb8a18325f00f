// Chooses how many TCP connections a link's large transfers use, by measuring their throughput.
//
// It starts with one, and tries the next higher count for as long as that is clearly faster. It
// then keeps its count for a while, and tries a lower and a higher one in turn. Only the time in
// which bytes were waiting for the network counts. It is plain data, with no clock.
#pragma once

#include <array>
#include <optional>

#include "base/clock.h"

namespace tx {

class FlowTuner {
 public:
  static constexpr std::array<size_t, 4> kCounts = {1, 4, 8, 16};

  explicit FlowTuner(size_t step = 0) : step_(step) {}

  size_t count() const { return kCounts[step_]; }
  // How long one connection has lately taken for this many bytes; 0 until that is known.
  Duration time_for(uint64_t bytes) const;

  // Adds bytes that the peer has acknowledged over `connections`, which is 0 for the link itself.
  // A measurement ends when it covers `interval`.
  void add(uint64_t bytes, Duration busy, size_t connections, Duration interval);

 private:
  struct Sample {
    uint64_t bytes = 0;
    Duration busy{};
    double rate() const { return bytes / std::chrono::duration<double>(busy).count(); }
  };
  struct Trial {
    size_t from_step;
    double from_rate;
  };

  void on_measured(const Sample& sample);
  bool more_may_help(double rate) const;
  void try_next_count(double rate);

  size_t step_;  // in kCounts
  Sample current_, last_;
  size_t connections_ = 0;   // those of `current_`
  bool is_settled_ = false;  // the connections have had time to reach their speed
  std::optional<Trial> trial_;
  bool tries_more_ = true;
  Duration until_next_trial_{};
};

}  // namespace tx
