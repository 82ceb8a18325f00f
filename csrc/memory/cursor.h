// Presents a list of regions as one stream of bytes, for scatter/gather I/O.
//
// Contiguous regions are handed out in place. Strided regions are packed into, or unpacked from, a
// scratch block. Used by one thread at a time.
#pragma once

#include <sys/uio.h>

#include <span>
#include <vector>

#include "memory/pool.h"
#include "memory/region.h"

namespace tx {

class Cursor {
 public:
  // A source's regions are read, and a sink's are written.
  enum class Role { kSource, kSink };

  Cursor() = default;
  Cursor(Role role, std::vector<Region> regions);

  size_t remaining() const { return remaining_; }

  // Fills `pieces` with up to `limit` of the next bytes, and returns how many pieces it used.
  // Returns 0 once the cursor is abandoned. A cursor abandons itself if a region's memory has
  // moved.
  size_t peek(std::span<iovec> pieces, size_t limit);
  // Consumes `size` bytes of the last peek(), which the caller has read or written.
  void advance(size_t size);

  // Whether peek() gives the regions' own memory, and not the scratch block.
  bool in_place() const {
    return !abandoned_ && index_ < regions_.size() && regions_[index_].view.contiguous();
  }

  // After this call the cursor touches no region.
  void abandon() { abandoned_ = true; }
  bool abandoned() const { return abandoned_; }

 private:
  iovec through_scratch(const View& view, size_t limit);

  Role role_ = Role::kSource;
  std::vector<Region> regions_;
  size_t index_ = 0;   // of the current region
  size_t offset_ = 0;  // in the current region's packed form
  size_t remaining_ = 0;
  bool abandoned_ = false;

  pool::Block scratch_;
  size_t scratch_begin_ = 0;  // the range of the current region that the scratch block holds
  size_t scratch_end_ = 0;
};

}  // namespace tx
