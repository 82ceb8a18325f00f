#include "memory/strided.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "memory/transpose.h"

namespace tx {
namespace {

// One loop of a copy, with its step on each side.
struct Loop {
  int64_t count;
  int64_t from;
  int64_t to;
};

// A constant size lets the compiler turn each memcpy into one move. 0 means "not constant".
template <size_t kRun>
[[gnu::always_inline]] inline void copy_runs(const std::byte* __restrict from,
                                             std::byte* __restrict to, Loop loop, size_t run) {
#pragma GCC unroll 4
  for (int64_t i = 0; i < loop.count; ++i) {
    std::memcpy(to + i * loop.to, from + i * loop.from, kRun ? kRun : run);
  }
}

template <size_t kRun>
void copy_line(const std::byte* from, std::byte* to, Loop loop, size_t run) {
  // With constant steps too, the compiler vectorises the loop. The cases are every other element,
  // reversed, and broadcast.
  constexpr int64_t kStep = kRun;
  if (kRun && loop.to == kStep) {
    if (loop.from == 2 * kStep) return copy_runs<kRun>(from, to, {loop.count, 2 * kStep, kStep}, 0);
    if (loop.from == -kStep) return copy_runs<kRun>(from, to, {loop.count, -kStep, kStep}, 0);
    if (loop.from == 0) return copy_runs<kRun>(from, to, {loop.count, 0, kStep}, 0);
  }
  copy_runs<kRun>(from, to, loop, run);
}

// Copies a plane that one side stores by rows and the other by columns. Going tile by tile uses
// whole cache lines on both sides. `row` is the loop with the smallest step in the destination, and
// `column` the loop with the smallest step in the source.
template <size_t kRun>
void copy_plane(const std::byte* from, std::byte* to, Loop column, Loop row, size_t run) {
  constexpr int64_t kTile = 32;
  const int64_t step = run;
  const Transposer transpose = column.from == step && row.to == step ? transposer(run) : nullptr;
  for (int64_t r = 0; r < row.count; r += kTile) {
    for (int64_t c = 0; c < column.count; c += kTile) {
      const std::byte* tile_from = from + r * row.from + c * column.from;
      std::byte* tile_to = to + r * row.to + c * column.to;
      Loop across{std::min(kTile, row.count - r), row.from, row.to};
      Loop down{std::min(kTile, column.count - c), column.from, column.to};
      if (transpose && across.count % kTransposeBlock == 0 && down.count % kTransposeBlock == 0) {
        transpose(tile_from, row.from, tile_to, column.to, across.count, down.count);
        continue;
      }
      if (across.count < down.count) std::swap(across, down);
      for (int64_t i = 0; i < down.count; ++i) {
        copy_runs<kRun>(tile_from + i * down.from, tile_to + i * down.to, across, run);
      }
    }
  }
}

template <size_t kRun>
void copy_nest(const std::byte* from, std::byte* to, std::span<const Loop> loops, size_t run,
               bool tiled) {
  if (tiled && loops.size() == 2) return copy_plane<kRun>(from, to, loops[0], loops[1], run);
  if (loops.size() == 1) return copy_line<kRun>(from, to, loops[0], run);
  for (int64_t i = 0; i < loops[0].count; ++i) {
    copy_nest<kRun>(from + i * loops[0].from, to + i * loops[0].to, loops.subspan(1), run, tiled);
  }
}

// Copies `run` bytes at each index of the nested loops, which it reorders for cache locality.
void copy_box(const std::byte* from, std::byte* to, std::span<Loop> loops, size_t run) {
  constexpr size_t kCacheLine = 64;
  if (loops.empty()) return void(std::memcpy(to, from, run));

  auto tightest = [&](int64_t Loop::* side) {
    return std::min_element(loops.begin(), loops.end(), [&](const Loop& a, const Loop& b) {
      return uint64_t(std::abs(a.*side) - 1) < uint64_t(std::abs(b.*side) - 1);  // 0 sorts last
    });
  };
  auto row = tightest(&Loop::to);
  std::rotate(row, row + 1, loops.end());
  auto column = tightest(&Loop::from);
  bool tiled = run < kCacheLine && column != loops.end() - 1 && loops.back().from != 0;
  if (tiled) std::rotate(column, column + 1, loops.end() - 1);

  switch (run) {
    case 1:
      return copy_nest<1>(from, to, loops, run, tiled);
    case 2:
      return copy_nest<2>(from, to, loops, run, tiled);
    case 4:
      return copy_nest<4>(from, to, loops, run, tiled);
    case 8:
      return copy_nest<8>(from, to, loops, run, tiled);
    case 16:
      return copy_nest<16>(from, to, loops, run, tiled);
    default:
      return copy_nest<0>(from, to, loops, run, tiled);
  }
}

// Cuts a range of the packed form into boxes, each as large as it can be: some steps along one
// axis, with all of the axes inside that one. `slab` is the packed size of a step.
template <bool kPack>
void copy_range(const View& view, size_t offset, size_t size, std::byte* packed) {
  const std::span<const Axis> axes = view.axes;
  const size_t innermost = axes.size() - 1;
  for (const size_t end = offset + size; offset < end;) {
    size_t level = innermost, slab = 1;
    for (; level > 0; --level) {
      const size_t larger = slab * axes[level].extent;
      if (offset % larger != 0 || end - offset < larger) break;
      slab = larger;
    }
    const size_t extent = axes[level].extent;
    const size_t steps = std::min((end - offset) / slab, extent - offset / slab % extent);

    std::array<Loop, kMaxRank> loops;
    int64_t step = slab;
    for (size_t i = level; i < innermost; ++i) {
      const int64_t count = i == level ? steps : axes[i].extent, stride = axes[i].stride;
      loops[i - level] = kPack ? Loop{count, stride, step} : Loop{count, step, stride};
      step /= axes[i + 1].extent;
    }
    std::byte* strided = view.data + offset_of(axes.data(), axes.size(), offset);
    copy_box(kPack ? strided : packed, kPack ? packed : strided, {loops.data(), innermost - level},
             level == innermost ? steps : axes.back().extent);
    offset += steps * slab;
    packed += steps * slab;
  }
}

}  // namespace

View::View(const void* first_element, size_t itemsize, std::span<const Axis> layout)
    : View(first_element, itemsize) {
  for (const Axis& axis : layout) size *= axis.extent;
  if (size == 0) return;

  Axis inner{int64_t(itemsize), 1};
  for (auto axis = layout.rbegin(); axis != layout.rend(); ++axis) {
    if (axis->extent == 1) continue;
    if (axis->stride == inner.extent * inner.stride) {
      inner.extent *= axis->extent;
    } else {
      axes.push_back(inner);
      inner = *axis;
    }
  }
  if (!axes.empty()) axes.push_back(inner);
  std::reverse(axes.begin(), axes.end());
}

std::pair<int64_t, int64_t> View::bounds() const {
  if (contiguous()) return {0, size};
  int64_t low = 0, high = 1;
  for (const Axis& axis : axes) (axis.stride < 0 ? low : high) += (axis.extent - 1) * axis.stride;
  return {low, high};
}

bool View::overlaps_itself() const {
  std::vector<Axis> sorted = axes;
  for (Axis& axis : sorted) axis.stride = std::abs(axis.stride);
  std::sort(sorted.begin(), sorted.end(), [](Axis a, Axis b) { return a.stride < b.stride; });
  int64_t covered = 1;
  for (const Axis& axis : sorted) {
    if (axis.extent > 1 && axis.stride < covered) return true;
    covered += (axis.extent - 1) * axis.stride;
  }
  return false;
}

void pack(const View& from, size_t offset, size_t size, std::byte* to) {
  if (size == 0) return;
  if (from.contiguous()) return void(std::memcpy(to, from.data + offset, size));
  copy_range<true>(from, offset, size, to);
}

void unpack(const std::byte* from, const View& to, size_t offset, size_t size) {
  if (size == 0) return;
  if (to.contiguous()) return void(std::memcpy(to.data + offset, from, size));
  copy_range<false>(to, offset, size, const_cast<std::byte*>(from));
}

}  // namespace tx
