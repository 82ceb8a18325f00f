// The library's clock, and its types for deadlines and durations. Thread-safe.
#pragma once

#include <chrono>

namespace tx {

using namespace std::chrono_literals;

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;
using Duration = Clock::duration;

constexpr Time kNever = Time::max();

}  // namespace tx
