#include "protocol/flow_tuner.h"

#include <algorithm>
#include <utility>

namespace tx {
namespace {

constexpr Duration kTimeBetweenTrials = 10s;
// More connections are kept if they give this part of what they would if each kept its rate.
constexpr double kLeastGain = 0.15;
// In bytes a second. A faster flow is limited by the one thread that serves all of them, and not by
// the network: clouds hold a flow to 10 Gbit/s or less.
constexpr double kFastestLimitedFlow = 1.5e9;

}  // namespace

Duration FlowTuner::time_for(uint64_t bytes) const {
  if (last_.bytes == 0) return {};
  const double seconds = bytes * std::max<size_t>(connections_, 1) /
                         Sample{last_.bytes + current_.bytes, last_.busy + current_.busy}.rate();
  return std::chrono::duration_cast<Duration>(
      std::chrono::duration<double>(std::min(seconds, 1e6)));
}

void FlowTuner::add(uint64_t bytes, Duration busy, size_t connections, Duration interval) {
  if (std::exchange(connections_, connections) != connections) {
    current_ = {};
    is_settled_ = false;
  }
  current_.bytes += bytes;
  current_.busy += busy;
  if (current_.busy < interval || current_.bytes == 0) return;
  last_ = std::exchange(current_, {});
  if (std::exchange(is_settled_, true) && connections == count()) on_measured(last_);
}

void FlowTuner::on_measured(const Sample& sample) {
  if (!trial_) {
    if ((until_next_trial_ -= sample.busy) <= Duration()) try_next_count(sample.rate());
    return;
  }
  const auto [from_step, from_rate] = *std::exchange(trial_, std::nullopt);
  const auto [fewer, more] = std::minmax(kCounts[from_step], kCounts[step_]);
  const double speed_up = tries_more_ ? sample.rate() / from_rate : from_rate / sample.rate();
  const bool more_is_better = speed_up >= 1 + kLeastGain * (double(more) / fewer - 1);
  const bool is_last = tries_more_ ? !more_may_help(sample.rate()) : step_ == 0;
  if (more_is_better == tries_more_ && !is_last) return try_next_count(sample.rate());
  if (more_is_better != tries_more_) step_ = from_step;
  tries_more_ = !tries_more_;
  until_next_trial_ = kTimeBetweenTrials;
}

bool FlowTuner::more_may_help(double rate) const {
  return step_ + 1 < kCounts.size() && rate / count() < kFastestLimitedFlow;
}

void FlowTuner::try_next_count(double rate) {
  tries_more_ = more_may_help(rate) && (tries_more_ || step_ == 0);
  if (!tries_more_ && step_ == 0) return;
  trial_ = {step_, rate};
  tries_more_ ? ++step_ : --step_;
}

}  // namespace tx
