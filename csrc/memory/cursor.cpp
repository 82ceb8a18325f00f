#include "memory/cursor.h"

#include <algorithm>

#include "base/bytes.h"

namespace tx {
namespace {

// Large enough for whole tiles of a wide transposed matrix, small enough to stay in the L2 cache.
constexpr size_t kScratchSize = 512 * KiB;

}  // namespace

Cursor::Cursor(Role role, std::vector<Region> regions) : role_(role), regions_(std::move(regions)) {
  std::erase_if(regions_, [](const Region& region) { return region.view.size == 0; });
  for (const Region& region : regions_) remaining_ += region.view.size;
}

size_t Cursor::peek(std::span<iovec> pieces, size_t limit) {
  size_t used = 0;
  size_t offset = offset_;
  for (size_t i = index_; i < regions_.size() && used < pieces.size() && limit > 0; ++i) {
    if (!regions_[i].intact()) abandon();
    if (abandoned_) return 0;
    const View& view = regions_[i].view;
    if (!view.contiguous()) {
      if (used == 0) pieces[used++] = through_scratch(view, limit);
      break;
    }
    size_t size = std::min(limit, view.size - offset);
    pieces[used++] = {view.data + offset, size};
    limit -= size;
    offset = 0;
  }
  return used;
}

iovec Cursor::through_scratch(const View& view, size_t limit) {
  if (!scratch_) scratch_ = pool::allocate(kScratchSize);
  if (offset_ >= scratch_end_) {
    scratch_begin_ = offset_;
    scratch_end_ = std::min(view.size, offset_ + kScratchSize);
    if (role_ == Role::kSource) pack(view, offset_, scratch_end_ - offset_, scratch_.get());
  }
  return {scratch_.get() + (offset_ - scratch_begin_), std::min(limit, scratch_end_ - offset_)};
}

void Cursor::advance(size_t size) {
  remaining_ -= size;
  while (size > 0 && !abandoned_) {
    const View& view = regions_[index_].view;
    size_t step = std::min(size, view.size - offset_);
    offset_ += step;
    size -= step;
    if (role_ == Role::kSink && offset_ == scratch_end_) {
      unpack(scratch_.get(), view, scratch_begin_, scratch_end_ - scratch_begin_);
    }
    if (offset_ == view.size) {
      ++index_;
      offset_ = scratch_end_ = 0;
    }
  }
}

}  // namespace tx
