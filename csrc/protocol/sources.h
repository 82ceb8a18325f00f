// The last part of a head, which says more of some offered tensors than their addresses.
//
// - A tensor with long runs has its layout there: its axes and index lists. The receiver can then
//   read its pieces where they are. A list that several tensors use is there once.
// - A tensor from the shared pool also has its place in a segment. The receiver then copies it from
//   a mapping of that segment or, if the tensor is to be shared, holds its block.
//
// A head has no such part if no tensor needs it. Used under the engine's lock.
#pragma once

#include <functional>

#include "memory/direct_copy.h"
#include "memory/shared_pool.h"
#include "protocol/manifest.h"

namespace tx {

// No route reads runs that are shorter than this one by one.
constexpr size_t kShortestDescribedRun = 4 * KiB;

// Whether a strided tensor's layout is in its head.
inline bool has_long_runs(const Region& region) {
  return !region.on_gpu() && region.view.run_size() >= kShortestDescribedRun;
}

class SourceWriter {
 public:
  // `location` is null for a tensor that is not in the shared pool.
  void add(size_t tensor, const View& view, const shared::Location* location, bool share);
  void append_to(std::string& head) const;

 private:
  std::string records_, axes_;
  std::vector<int64_t> indices_;
  std::map<std::pair<const int64_t*, int64_t>, int64_t> lists_;  // positions in `indices_`
};

// What a receiver knows of an offered tensor's memory.
struct Source {
  // Its `data` is an address in the owner's process or, if there is a segment, in this one. The
  // view is empty if the head says nothing of the tensor.
  View view;
  shared::SegmentPtr segment;
  shared::Range block;
  bool share = false;  // a receive that wants a new tensor gets this memory
};

// Returns the peer's segment with an id, or null if this process could not map it.
using FindSegment = std::function<shared::SegmentPtr(uint64_t)>;

// Returns a Source for each tensor. `locations` are the head's. A tensor that is to be shared has
// no segment if `find_segment` has failed.
std::vector<Source> read_sources(Reader& in, const Manifest& manifest,
                                 std::span<const uint64_t> locations,
                                 const FindSegment& find_segment);

}  // namespace tx
