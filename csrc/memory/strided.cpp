#include "memory/strided.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "memory/transpose.h"

namespace tx {
namespace {

constexpr size_t kCacheLine = 64;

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

// The hardware cannot predict a list's addresses, so the loop prefetches the start of later runs.
template <bool kPack, size_t kRun>
void copy_listed_runs(std::byte* strided, std::byte* packed, const Axis& axis, size_t run) {
  constexpr int64_t kRunsAhead = 8;
  const size_t prefetched = std::min(run, 4 * kCacheLine);
  for (int64_t i = 0; i < axis.extent; ++i, packed += run) {
    if (!kRun && i + kRunsAhead < axis.extent) {
      const std::byte* later = strided + int64_t(axis.offset_of(i + kRunsAhead));
      for (size_t at = 0; at < prefetched; at += kCacheLine) __builtin_prefetch(later + at, !kPack);
      __builtin_prefetch(later + prefetched - 1, !kPack);
    }
    std::byte* listed = strided + int64_t(axis.offset_of(i));
    std::memcpy(kPack ? packed : listed, kPack ? listed : packed, kRun ? kRun : run);
  }
}

// Copies `run` bytes at each index of the axes, which take `size` bytes in the packed form.
template <bool kPack>
void copy_axes(std::byte* strided, std::byte* packed, std::span<const Axis> axes, size_t size,
               size_t run) {
  if (std::ranges::none_of(axes, &Axis::indices)) {
    std::array<Loop, kMaxRank> loops;
    for (size_t i = 0; i < axes.size(); ++i) {
      const int64_t count = axes[i].extent, stride = axes[i].stride, step = size /= count;
      loops[i] = kPack ? Loop{count, stride, step} : Loop{count, step, stride};
    }
    copy_box(kPack ? strided : packed, kPack ? packed : strided, {loops.data(), axes.size()}, run);
  } else if (axes.size() > 1) {
    size /= axes[0].extent;
    for (int64_t i = 0; i < axes[0].extent; ++i) {
      copy_axes<kPack>(strided + int64_t(axes[0].offset_of(i)), packed + i * size, axes.subspan(1),
                       size, run);
    }
  } else {
    const auto copy = run == 1   ? copy_listed_runs<kPack, 1>
                      : run == 2 ? copy_listed_runs<kPack, 2>
                      : run == 4 ? copy_listed_runs<kPack, 4>
                      : run == 8 ? copy_listed_runs<kPack, 8>
                                 : copy_listed_runs<kPack, 0>;
    copy(strided, packed, axes[0], run);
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
    const size_t extent = axes[level].extent, first = offset / slab % extent;
    const size_t steps = std::min((end - offset) / slab, extent - first);

    std::array<Axis, kMaxRank + 1> box;
    std::ranges::copy(axes.subspan(level), box.begin());
    box[0].extent = steps;
    if (box[0].indices) box[0].indices += first;
    // copy_axes() adds the offset of each step, which an index list gives even the first step.
    uint64_t origin = offset_of(axes.data(), axes.size(), offset);
    for (size_t i = 0; i < innermost - level; ++i) origin -= box[i].offset_of(0);
    copy_axes<kPack>(view.data + int64_t(origin), packed, {box.data(), innermost - level},
                     steps * slab, level == innermost ? steps : axes.back().extent);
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
    if (axis->extent == 1) {
      data += int64_t(axis->offset_of(0));
    } else if (axis->stride == inner.extent * inner.stride && !axis->indices && !inner.indices) {
      inner.extent *= axis->extent;
    } else {
      axes.push_back(inner);
      inner = *axis;
    }
  }
  if (!axes.empty()) axes.push_back(inner);
  std::reverse(axes.begin(), axes.end());
}

Run View::run_at(size_t position, size_t limit) const {
  limit = std::min(limit, size - position);
  if (contiguous()) return {int64_t(position), limit};
  auto offset_at = [&](size_t ahead) {
    return offset_of(axes.data(), axes.size(), position + ahead);
  };
  Run run{offset_at(0), run_size() - position % run_size()};
  while (run.size < limit && uint64_t(offset_at(run.size)) == run.offset + run.size) {
    run.size += run_size();
  }
  return {run.offset, std::min(run.size, limit)};
}

std::pair<int64_t, int64_t> reach_of(const Axis& axis) {
  if (!axis.indices) return {0, axis.extent - 1};
  const auto [lowest, highest] = std::ranges::minmax(std::span(axis.indices, axis.extent));
  return {lowest, highest};
}

std::pair<int64_t, int64_t> View::bounds() const {
  if (contiguous()) return {0, size};
  int64_t low = 0, high = 1;
  for (const Axis& axis : axes) {
    const auto [lowest, highest] = reach_of(axis);
    low += (axis.stride < 0 ? highest : lowest) * axis.stride;
    high += (axis.stride < 0 ? lowest : highest) * axis.stride;
  }
  return {low, high};
}

bool View::overlaps_itself() const {
  std::vector<Axis> sorted = axes;
  for (Axis& axis : sorted) {
    const auto [lowest, highest] = reach_of(axis);
    axis = {highest - lowest + 1, std::abs(axis.stride)};
  }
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

void copy_between(const View& from, const View& to, size_t offset, size_t size) {
  if (from.contiguous()) return unpack(from.data + offset, to, offset, size);
  if (to.contiguous()) return pack(from, offset, size, to.data + offset);
  const bool has_long_runs = std::min(from.run_size(), to.run_size()) >= kShortestCopiedRun;
  std::byte scratch[16 << 10];
  for (const size_t end = offset + size; offset < end; offset += size) {
    if (has_long_runs) {
      const CommonRun run = common_run(from, to, offset, end - offset);
      std::memcpy(to.data + run.to, from.data + run.from, size = run.size);
    } else {
      pack(from, offset, size = std::min(sizeof scratch, end - offset), scratch);
      unpack(scratch, to, offset, size);
    }
  }
}

CommonRun common_run(const View& from, const View& to, size_t position, size_t limit) {
  // Merging a long row of neighbours again for each short run of the other view would be quadratic.
  limit = std::min(limit, std::max(from.run_size(), to.run_size()));
  const bool source_first = from.run_size() < to.run_size();
  const Run first = (source_first ? from : to).run_at(position, limit);
  const Run second = (source_first ? to : from).run_at(position, first.size);
  return {(source_first ? first : second).offset, (source_first ? second : first).offset,
          second.size};
}

}  // namespace tx
