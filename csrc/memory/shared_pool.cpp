#include "memory/shared_pool.h"

#include <unistd.h>

#include <list>
#include <mutex>

#include "base/bytes.h"
#include "base/request.h"

namespace tx::shared {
namespace {

// A segment takes only address space until its blocks are used.
constexpr size_t kSmallestSegment = 256 * MiB, kSegmentGrowth = 3;
// Testing whether a spare is still held costs system calls. An allocation tests this many and one
// more for each page of its size, so the tests never cost much more than new pages would.
constexpr size_t kFewestTests = 8;
constexpr size_t kMostTestsInTrim = 1024;  // for each size class

// A block of a page or more consists of whole pages, so that it can free them.
size_t unit_of(size_t size) {
  static const size_t page_size = getpagesize();
  return size < page_size ? pool::kAlignment : page_size;
}

size_t block_size_for(size_t size) {
  size = pool::size_class(std::max(size, pool::kAlignment));
  return round_up(size, unit_of(size));
}

class Pool {
 public:
  pool::Block reuse(size_t size) {
    std::unique_lock lock(mutex_);
    Spares& spares = with_pages_[size];
    const size_t tests = std::min(spares.size(), kFewestTests + size / (4 * KiB));
    for (size_t test = 0; test < tests; ++test) {
      if (!spares.front().is_held()) {
        Spares taken;
        taken.splice(taken.end(), spares, spares.begin());
        spare_bytes_ -= size;
        lock.unlock();
        return lend(std::move(taken));
      }
      spares.splice(spares.end(), spares, spares.begin());
    }
    return {};
  }

  pool::Block allocate(size_t size) {
    if (spare_bytes_ > pool::limit() && unit_of(size) > pool::kAlignment) trim(kNever);
    Spares taken;
    {
      std::lock_guard lock(mutex_);
      Spares& spares = without_pages_[size];
      if (spares.empty()) spares.push_back({carve(size), {}});
      taken.splice(taken.end(), spares, spares.begin());
    }
    const Location& location = taken.front().location;
    if (const auto error = error_of([&] { location.segment->reserve_pages(location.block); })) {
      std::lock_guard lock(mutex_);
      without_pages_[size].splice(without_pages_[size].end(), taken);
      throw *error;
    }
    resident_bytes_ += size;
    return lend(std::move(taken));
  }

  void trim(Time idle_since) {
    std::vector<std::pair<std::byte*, size_t>> idle;
    {
      std::lock_guard lock(mutex_);
      for (auto& [size, spares] : with_pages_) {
        if (unit_of(size) == pool::kAlignment) continue;
        for (size_t left = std::min(spares.size(), kMostTestsInTrim); left > 0; --left) {
          Spare& spare = spares.front();
          if (spare.since >= idle_since || spare.is_held()) {
            spares.splice(spares.end(), spares, spares.begin());
            continue;
          }
          idle.emplace_back(spare.location.segment->data() + spare.location.block.offset, size);
          Spares& freeing = freeing_[idle.back().first];
          freeing.splice(freeing.end(), spares, spares.begin());
          spare_bytes_ -= size;
        }
      }
    }
    for (const auto& [data, size] : idle) {
      // A registration of the block has to end first, or it would keep the old pages.
      free_when_unused(data, size, [](void* data, size_t) {
        error_of([&] { process_singleton<Pool>().free_pages(data); });
      });
    }
  }

  SegmentPtr segment_at(const std::byte* address) {
    if (mapped_bytes_ == 0) return nullptr;
    std::lock_guard lock(mutex_);
    for (const SegmentPtr& segment : segments_) {
      if (address >= segment->data() && address < segment->data() + segment->size()) return segment;
    }
    return nullptr;
  }

  size_t resident_bytes() const { return resident_bytes_; }

 private:
  struct Spare {
    bool is_held() {
      const bool held = location.segment->is_held(location.block);
      if (held) since = Clock::now();
      return held;
    }

    Location location;
    Time since;  // when it was last known to be in use
  };
  using Spares = std::list<Spare>;

  // A block in use. It keeps its list node, so that freeing it allocates nothing.
  struct InUse {
    ~InUse() {
      hold.reset();
      if (generation == fork_generation()) process_singleton<Pool>().take_back(std::move(node));
    }

    Spares node;
    std::shared_ptr<void> hold;
    const unsigned generation = fork_generation();
  };

  static pool::Block lend(Spares node) {
    auto in_use = std::make_shared<InUse>();
    in_use->node = std::move(node);
    const auto& [segment, block] = in_use->node.front().location;
    in_use->hold = segment->hold(block);
    return pool::adopt(segment->data() + block.offset, in_use);
  }

  void take_back(Spares node) {
    const size_t size = node.front().location.block.size;
    node.front().since = Clock::now();
    {
      std::lock_guard lock(mutex_);
      Spares& spares = with_pages_.at(size);
      spares.splice(spares.end(), node);
      spare_bytes_ += size;
    }
    // Only an endpoint would trim the pool later.
    if (unit_of(size) > pool::kAlignment && !pool::CacheUser::exists())
      error_of([&] { trim(kNever); });
  }

  void free_pages(void* data) {
    std::unique_lock lock(mutex_);
    auto freeing = freeing_.extract(data);
    if (!freeing) return;  // it belongs to a fork's parent
    const auto [segment, block] = freeing.mapped().front().location;
    lock.unlock();
    segment->free_pages(block);
    resident_bytes_ -= block.size;
    lock.lock();
    without_pages_[block.size].splice(without_pages_[block.size].begin(), freeing.mapped());
  }

  // Takes a block that has never been used.
  Location carve(size_t size) {
    with_pages_.try_emplace(size);
    const size_t first = round_up(Segment::kUnit, unit_of(size));
    uint64_t offset = round_up(carved_, unit_of(size));
    if (segments_.empty() || offset + size > segments_.back()->size()) {
      add_segment(first + size);
      offset = first;
      rows_ = 0;
    }
    carved_ = offset + size;
    return {segments_.back(), {offset, size, rows_++}};
  }

  // If address space is short, the segment is smaller than the pool would like.
  void add_segment(size_t needed) {
    size_t size =
        std::max(kSmallestSegment, kSegmentGrowth * std::max(needed, mapped_bytes_.load()));
    while (const auto error = error_of([&] { segments_.push_back(Segment::create(size)); })) {
      if (size == needed) throw *error;
      size = std::max(needed, size / 4);
    }
    mapped_bytes_ += size;
  }

  std::mutex mutex_;
  std::vector<SegmentPtr> segments_;
  uint64_t carved_ = 0;                                  // the used part of the last segment
  uint64_t rows_ = 0;                                    // the number of its blocks
  std::map<size_t, Spares> with_pages_, without_pages_;  // by size
  std::map<void*, Spares> freeing_;  // on their way from the first to the second, by address
  std::atomic<size_t> mapped_bytes_ = 0, resident_bytes_ = 0;
  std::atomic<size_t> spare_bytes_ = 0;  // of `with_pages_`
};

}  // namespace

pool::Block reuse(size_t size) { return process_singleton<Pool>().reuse(block_size_for(size)); }

pool::Block allocate(size_t size) {
  return process_singleton<Pool>().allocate(block_size_for(size));
}

void trim(Time idle_since) {
  process_singleton<Pool>().trim(idle_since);
  Segment::trim_orphans();
}

size_t resident_bytes() { return process_singleton<Pool>().resident_bytes(); }

std::optional<Location> locate(const View& view) {
  SegmentPtr segment = process_singleton<Pool>().segment_at(view.data);
  if (!segment) return std::nullopt;
  const int64_t offset = view.data - segment->data();
  const auto [low, high] = view.bounds();
  const auto block = segment->held_at(offset + low);
  if (!block || uint64_t(offset + high) > block->offset + block->size) return std::nullopt;
  return Location{std::move(segment), *block};
}

Allocation allocation_at(const std::byte* address) {
  const std::optional<Location> location = locate({address, 1});
  if (!location) return {};
  const auto& [segment, block] = *location;
  return {reinterpret_cast<uintptr_t>(segment->data()) + block.offset, block.size, true};
}

}  // namespace tx::shared
