#include "memory/cursor.h"

#include <algorithm>

#include "base/bytes.h"

namespace tx {
namespace {

// Large enough for whole tiles of a wide transposed matrix, small enough to stay in the L2 cache.
constexpr size_t kScratchSize = 512 * KiB;

}  // namespace

RegionStream::RegionStream(std::vector<Region> regions) {
  entries_.reserve(regions.size());
  for (Region& region : regions) {
    if (region.view.size > 0) entries_.push_back({size_ += region.view.size, std::move(region)});
  }
}

void RegionStream::abandon() {
  abandoned_ = true;
  entries_.clear();
}

Cursor::Cursor(Role role, RegionStreamPtr stream, size_t offset, size_t size)
    : role_(role), stream_(std::move(stream)), position_(offset), end_(offset + size) {
  const auto& entries = stream_->entries_;
  index_ =
      std::ranges::upper_bound(entries, offset, {}, &RegionStream::Entry::end) - entries.begin();
}

size_t Cursor::peek(std::span<iovec> pieces) {
  size_t used = 0;
  for (size_t i = index_, position = position_; position < end_ && used < pieces.size(); ++i) {
    if (!abandoned() && !stream_->entries_[i].region.intact()) stream_->abandon();
    if (abandoned()) return 0;
    const View& view = view_at(i);
    if (!is_in_place(view)) {
      if (used == 0) pieces[used++] = through_scratch();
      break;
    }
    const size_t start = start_of(i), end = std::min(end_, start + view.size);
    while (position < end && used < pieces.size()) {
      const Run run = view.run_at(position - start, end - position);
      pieces[used++] = {view.data + run.offset, run.size};
      position += run.size;
    }
  }
  return used;
}

iovec Cursor::through_scratch() {
  if (!scratch_) scratch_ = pool::allocate(kScratchSize);
  if (position_ >= scratch_end_) {
    scratch_begin_ = position_;
    scratch_end_ = std::min({end_, stream_->entries_[index_].end, position_ + kScratchSize});
    if (role_ == Role::kSource) {
      pack(view_at(index_), position_ - start_of(index_), scratch_end_ - position_, scratch_.get());
    }
  }
  return {scratch_.get() + (position_ - scratch_begin_), scratch_end_ - position_};
}

void Cursor::advance(size_t size) {
  stream_->moved_ += size;
  position_ += size;
  if (size == 0 || abandoned()) return;
  if (role_ == Role::kSink && position_ == scratch_end_) {
    unpack(scratch_.get(), view_at(index_), scratch_begin_ - start_of(index_),
           scratch_end_ - scratch_begin_);
  }
  while (position_ < end_ && position_ >= stream_->entries_[index_].end) ++index_;
}

}  // namespace tx
