// The library's clock, and its types for deadlines and durations. Thread-safe.
#pragma once

#include <chrono>
#include <ctime>

namespace tx {

using namespace std::chrono_literals;

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;
using Duration = Clock::duration;

constexpr Time kNever = Time::max();

// Up to 10 ms behind Clock::now(), and several times as quick to read.
inline Time coarse_now() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return Time(std::chrono::seconds(now.tv_sec) + std::chrono::nanoseconds(now.tv_nsec));
}

}  // namespace tx
