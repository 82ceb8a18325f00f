#include "memory/pool.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <list>
#include <map>
#include <memory>
#include <mutex>

#include "base/bytes.h"
#include "base/fd.h"
#include "base/thread.h"

namespace tx::pool {
namespace {

constexpr size_t kLargestFromMalloc = 64 * KiB;  // up to this size, malloc reuses memory itself
constexpr size_t kHugePage = 2 * MiB;

struct Unmap {
  size_t size;
  void operator()(std::byte* data) const;
};
using Mapping = std::unique_ptr<std::byte, Unmap>;

struct Spare {
  Mapping mapping;
  Time since;
};
using Spares = std::list<Spare>;

struct Cache {
  std::mutex mutex;
  size_t limit = 0;
  Spares by_age;
  std::multimap<size_t, Spares::iterator> by_size;  // among equal sizes, oldest first
  size_t bytes = 0;
  size_t users = 0;
  std::map<const std::byte*, size_t> mapped;  // every large block, spare or not

  // Hands the evicted blocks back, so that the caller can unmap them after unlocking.
  template <class Predicate>
  Spares evict_while(Predicate unwanted) {
    Spares evicted;
    while (!by_age.empty() && unwanted(by_age.front())) {
      size_t size = by_age.front().mapping.get_deleter().size;
      by_size.erase(by_size.lower_bound(size));
      bytes -= size;
      evicted.splice(evicted.end(), by_age, by_age.begin());
    }
    return evicted;
  }
};

// Never destroyed: tensors may be freed at any point of the process's exit.
Cache& cache = *std::make_unique<Cache>().release();

void Unmap::operator()(std::byte* data) const {
  {
    std::lock_guard lock(cache.mutex);
    cache.mapped.erase(data);
  }
  free_when_unused(data, size, [](void* memory, size_t size) { munmap(memory, size); });
}

// The lock that free_when_unused() takes may still be held for the fork, so the spare blocks are
// unmapped directly.
void reset_in_child() {
  cache.users = 0;
  for (Spare& spare : cache.evict_while([](const Spare&) { return true; })) {
    cache.mapped.erase(spare.mapping.get());
    munmap(spare.mapping.release(), spare.mapping.get_deleter().size);
  }
  cache.mutex.unlock();
}

[[maybe_unused]] const int fork_hooks =
    pthread_atfork([] { cache.mutex.lock(); }, [] { cache.mutex.unlock(); }, reset_in_child);

void evict_older_than(Time time) {
  Spares evicted;
  std::lock_guard lock(cache.mutex);
  evicted = cache.evict_while([&](const Spare& spare) { return spare.since < time; });
}

Mapping reuse(size_t size) {
  std::lock_guard lock(cache.mutex);
  auto [oldest, end] = cache.by_size.equal_range(size);
  if (oldest == end) return {nullptr, {size}};
  auto newest = std::prev(end);
  Mapping mapping = std::move(newest->second->mapping);
  cache.by_age.erase(newest->second);
  cache.by_size.erase(newest);
  cache.bytes -= size;
  return mapping;
}

Mapping map(size_t size) {
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) return {nullptr, {size}};
  if (size >= kHugePage) madvise(data, size, MADV_HUGEPAGE);
  Mapping mapping(static_cast<std::byte*>(data), {size});
  std::lock_guard lock(cache.mutex);
  cache.mapped.emplace(mapping.get(), size);
  return mapping;
}

void keep_for_reuse(Mapping mapping) noexcept try {
  size_t size = mapping.get_deleter().size;
  Spares moving;
  moving.push_back({std::move(mapping), Clock::now()});
  std::lock_guard lock(cache.mutex);
  if (cache.users == 0 || size > cache.limit) return;
  cache.by_size.emplace(size, moving.begin());
  cache.by_age.splice(cache.by_age.end(), moving);
  cache.bytes += size;
  moving = cache.evict_while([](const Spare&) { return cache.bytes > cache.limit; });
} catch (const std::bad_alloc&) {
  // With no memory left for the bookkeeping, the block is unmapped instead of cached.
}

[[noreturn]] void out_of_memory(size_t size) {
  throw os_error(concat("allocate ", size, " bytes to receive into"), ENOMEM);
}

using Header = Block::Header;

// A per-thread cache of the smallest blocks. A message may allocate and free dozens of tensors,
// which is more than malloc's own per-thread cache holds. This cache takes no lock, and holds at
// most a few hundred kilobytes.
class TinyBlocks {
 public:
  static constexpr size_t kLargest = 1 * KiB;

  ~TinyBlocks() {
    for (size_t capacity = 0; capacity <= kLargest; capacity += kAlignment) {
      while (Header* header = take(capacity)) std::free(header);
    }
    vacancies_ = 0;  // the exiting thread may free more tensors after this destructor
  }

  Header* take(size_t capacity) {
    Header* header = spares_[capacity / kAlignment];
    if (!header) return nullptr;
    spares_[capacity / kAlignment] = header->next_spare;
    ++vacancies_;
    return header;
  }

  bool keep(Header* header) {
    if (vacancies_ == 0) return false;
    header->next_spare = std::exchange(spares_[header->capacity / kAlignment], header);
    --vacancies_;
    return true;
  }

 private:
  std::array<Header*, kLargest / kAlignment + 1> spares_{};
  size_t vacancies_ = 512;
};

thread_local TinyBlocks tiny_blocks;

[[gnu::constructor]] void set_thread_local_initializer() {
  thread_local_initializer = [] { std::free(tiny_blocks.take(0)); };
}

// Allocates a header, followed by `extra` bytes.
Header* new_header(size_t extra, size_t capacity) {
  void* raw = std::malloc(sizeof(Header) + extra);
  if (!raw) out_of_memory(capacity);
  return std::construct_at(static_cast<Header*>(raw), 1, nullptr, capacity, nullptr);
}

Block allocate_small(size_t size) {
  size_t capacity = round_up(size, kAlignment);
  if (Header* spare = capacity <= TinyBlocks::kLargest ? tiny_blocks.take(capacity) : nullptr) {
    spare->references.store(1, std::memory_order_relaxed);
    return Block(spare);
  }
  Header* header = new_header(capacity + kAlignment, capacity);
  header->data = reinterpret_cast<std::byte*>(header + 1);
  header->data += -reinterpret_cast<uintptr_t>(header->data) % kAlignment;
  return Block(header);
}

struct Adopted : Header {
  static constexpr size_t kCapacity = SIZE_MAX;  // marks such a header

  std::shared_ptr<void> owner;
};

}  // namespace

// There are eight size classes for each power of two.
size_t size_class(size_t size) {
  size_t step = std::bit_floor(size) / 8;
  return round_up(size, step);
}

Block adopt(std::byte* data, std::shared_ptr<void> owner) {
  auto header = std::make_unique<Adopted>();
  header->references = 1;
  header->data = data;
  header->capacity = Adopted::kCapacity;
  header->owner = std::move(owner);
  return Block(static_cast<Header*>(header.release()));
}

Block allocate(size_t size) {
  if (size <= kLargestFromMalloc) return allocate_small(size);
  size_t capacity = size_class(size);
  Mapping mapping = reuse(capacity);
  if (!mapping) mapping = map(capacity);
  if (!mapping) {
    evict_older_than(kNever);
    mapping = map(capacity);
  }
  if (!mapping) out_of_memory(size);
  Header* header = new_header(0, capacity);
  header->data = mapping.release();
  return Block(header);
}

void Block::recycle(Header* header) noexcept {
  if (header->capacity <= TinyBlocks::kLargest && tiny_blocks.keep(header)) return;
  if (header->capacity == Adopted::kCapacity) {
    return std::default_delete<Adopted>()(static_cast<Adopted*>(header));
  }
  if (header->capacity > kLargestFromMalloc) keep_for_reuse({header->data, {header->capacity}});
  std::free(header);
}

CacheUser::CacheUser() {
  std::lock_guard lock(cache.mutex);
  ++cache.users;
}

CacheUser::~CacheUser() {
  Spares evicted;
  std::lock_guard lock(cache.mutex);
  if (--cache.users == 0) evicted = cache.evict_while([](const Spare&) { return true; });
}

bool CacheUser::exists() {
  std::lock_guard lock(cache.mutex);
  return cache.users > 0;
}

void CacheUser::trim() { evict_older_than(Clock::now() - kIdleTime); }

void set_limit(size_t bytes) {
  Spares evicted;
  std::lock_guard lock(cache.mutex);
  cache.limit = bytes;
  evicted = cache.evict_while([](const Spare&) { return cache.bytes > cache.limit; });
}

size_t limit() {
  std::lock_guard lock(cache.mutex);
  return cache.limit;
}

size_t cached_bytes() {
  std::lock_guard lock(cache.mutex);
  return cache.bytes;
}

Allocation allocation_at(const std::byte* address) {
  std::lock_guard lock(cache.mutex);
  auto after = cache.mapped.upper_bound(address);
  if (after == cache.mapped.begin()) return {};
  auto [start, size] = *std::prev(after);
  if (address >= start + size) return {};
  return {reinterpret_cast<uintptr_t>(start), size, true};
}

}  // namespace tx::pool
