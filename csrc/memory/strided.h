// Copies between memory of any layout and packed bytes.
//
// A tensor's "packed" form is its elements in row-major order. Every function here works on any
// byte range of that form, so a tensor can be streamed in chunks or split between threads. Nothing
// here has shared state.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "memory/index.h"

namespace tx {

constexpr size_t kMaxRank = 64;  // NumPy's limit
// Runs of this many bytes are copied one at a time. Shorter ones are packed first.
constexpr size_t kShortestCopiedRun = 256;

// Returns the lowest and the highest multiple of its stride that an axis reaches.
std::pair<int64_t, int64_t> reach_of(const Axis& axis);

// A contiguous range of memory, at an offset from View::data.
struct Run {
  int64_t offset;
  size_t size;
};

// The address and layout of a tensor's memory, which the View does not own.
struct View {
  View() = default;
  View(const void* start, size_t bytes)
      : data(static_cast<std::byte*>(const_cast<void*>(start))), size(bytes) {}
  View(const void* first_element, size_t itemsize, std::span<const Axis> layout);

  bool contiguous() const { return axes.empty(); }
  // No contiguous run of the view is shorter than this.
  size_t run_size() const { return contiguous() ? size : axes.back().extent; }
  // Returns the run of up to `limit` bytes that starts at `position` of the packed form. Runs that
  // are neighbours in memory are merged.
  Run run_at(size_t position, size_t limit) const;
  // The offsets from `data` of the lowest byte, and of the end of the highest.
  std::pair<int64_t, int64_t> bounds() const;
  // Whether two elements may share a byte. It may be true for interleaved layouts where none do.
  // It does not look for repeats in an index list.
  bool overlaps_itself() const;
  bool operator==(const View&) const = default;

  std::byte* data = nullptr;
  size_t size = 0;  // of the packed form
  // The axes, outermost first, with adjacent axes merged where possible. The last axis counts the
  // bytes of the innermost contiguous run, which is one element or more. Empty if the whole view is
  // contiguous.
  std::vector<Axis> axes;
  std::shared_ptr<const void> index_lists;  // keeps the axes' index lists alive
};

// Copy bytes [offset, offset + size) of the view's packed form out of it, or into it.
void pack(const View& from, size_t offset, size_t size, std::byte* to);
void unpack(const std::byte* from, const View& to, size_t offset, size_t size);
// Likewise, from one view to another of the same size.
void copy_between(const View& from, const View& to, size_t offset, size_t size);

// Bytes that are contiguous in both of two views, with their offset in each.
struct CommonRun {
  int64_t from, to;
  size_t size;
};
CommonRun common_run(const View& from, const View& to, size_t position, size_t limit);

}  // namespace tx
