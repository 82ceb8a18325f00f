// Presents a list of regions as one stream of bytes, for scatter/gather I/O.
//
// A Cursor moves one range of a RegionStream, and several may work on different ranges at once.
// Long runs of a region are handed out in place. Short ones are packed into, or unpacked from, a
// scratch block. A stream and its cursors are used by one thread at a time.
#pragma once

#include <sys/uio.h>

#include <span>
#include <vector>

#include "memory/pool.h"
#include "memory/region.h"

namespace tx {

class RegionStream {
 public:
  explicit RegionStream(std::vector<Region> regions);

  size_t size() const { return size_; }
  // The bytes that no cursor has moved yet.
  size_t remaining() const { return size_ - std::min(moved_, size_); }

  // After this call no cursor touches a region. A stream also abandons itself if a region's memory
  // has moved.
  void abandon();
  bool abandoned() const { return abandoned_; }

 private:
  friend class Cursor;

  struct Entry {
    size_t end;  // in the stream
    Region region;
  };

  std::vector<Entry> entries_;
  size_t size_ = 0, moved_ = 0;
  bool abandoned_ = false;
};
using RegionStreamPtr = std::shared_ptr<RegionStream>;

class Cursor {
 public:
  // A source's regions are read, and a sink's are written.
  enum class Role { kSource, kSink };

  // The range must lie within the stream.
  Cursor(Role role, RegionStreamPtr stream, size_t offset, size_t size);

  // Fills `pieces` with the next bytes, and returns how many pieces it used. Returns 0 once the
  // stream is abandoned.
  size_t peek(std::span<iovec> pieces);
  // Consumes `size` bytes of the last peek(), which the caller has read or written.
  void advance(size_t size);

  // Whether peek() gives the regions' own memory, and not the scratch block.
  bool in_place() const { return !abandoned() && position_ < end_ && is_in_place(view_at(index_)); }
  bool abandoned() const { return stream_->abandoned(); }

 private:
  static bool is_in_place(const View& view) {
    return view.contiguous() || view.run_size() >= kShortestCopiedRun;
  }
  const View& view_at(size_t index) const { return stream_->entries_[index].region.view; }
  size_t start_of(size_t index) const { return stream_->entries_[index].end - view_at(index).size; }
  iovec through_scratch();

  const Role role_;
  const RegionStreamPtr stream_;
  size_t position_;  // in the stream, as the numbers below are
  const size_t end_;
  size_t index_;  // of the region at `position_`

  pool::Block scratch_;
  size_t scratch_begin_ = 0, scratch_end_ = 0;  // the range that the scratch block holds
};

}  // namespace tx
