// The receive pool, which allocates the host memory that tensors are received into.
//
// Faulting in fresh pages costs several times more than copying into resident ones, so large blocks
// are cached for reuse: up to a limit, and only while they are in demand. There is one pool for the
// process, since tensors outlive endpoints. Thread-safe.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <utility>

#include "base/clock.h"
#include "memory/region.h"

namespace tx::pool {

// A cached block that is not reused for this long is returned to the system.
constexpr Duration kIdleTime = 2s;
constexpr size_t kAlignment = 64;

// Shared ownership of aligned memory. Each block is a separate allocation, so keeping one
// block keeps no other alive. Unlike a shared_ptr it fits in a void*, so C interfaces can hold it.
class Block {
 public:
  struct Header {
    std::atomic<size_t> references;
    std::byte* data;
    size_t capacity;
    Header* next_spare;
  };

  Block() = default;
  // Takes over the reference that release() gave up.
  explicit Block(void* released) : header_(static_cast<Header*>(released)) {}
  Block(const Block& other) : header_(other.header_) {
    if (header_) header_->references.fetch_add(1, std::memory_order_relaxed);
  }
  Block(Block&& other) noexcept : header_(std::exchange(other.header_, nullptr)) {}
  Block& operator=(Block other) noexcept {
    std::swap(header_, other.header_);
    return *this;
  }
  ~Block() {
    if (header_ && header_->references.fetch_sub(1, std::memory_order_acq_rel) == 1) {
      recycle(header_);
    }
  }

  std::byte* get() const { return header_->data; }
  explicit operator bool() const { return header_; }
  void* release() { return std::exchange(header_, nullptr); }

 private:
  static void recycle(Header* header) noexcept;

  Header* header_ = nullptr;
};

// Throws kLimitExceeded.
Block allocate(size_t size);
// Makes a block of memory that is not the pool's. It drops `owner` when it is freed.
Block adopt(std::byte* data, std::shared_ptr<void> owner);
// Rounds a size up, so that tensors of nearly the same size share blocks.
size_t size_class(size_t size);

// The pool caches large blocks only while a CacheUser exists. Whoever holds a CacheUser calls
// trim() periodically.
class CacheUser {
 public:
  CacheUser();
  CacheUser(const CacheUser&) = delete;
  ~CacheUser();

  static bool exists();
  // Unmaps the cached blocks that have not been reused lately.
  void trim();
};

// Limits the total size of the cached large blocks. The limit is 0 until this is called.
void set_limit(size_t bytes);
size_t limit();
size_t cached_bytes();

// The large block that an address lies in, or an empty allocation.
Allocation allocation_at(const std::byte* address);

}  // namespace tx::pool
