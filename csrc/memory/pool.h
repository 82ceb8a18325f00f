// The memory that tensors are received into.
//
// Faulting in fresh pages costs several times more than copying into warm ones, so large blocks
// are kept for reuse: up to a limit, and only while they are in demand. There is one pool for the
// process, since tensors outlive endpoints. Thread-safe.
#pragma once

#include <atomic>
#include <cstddef>
#include <utility>

#include "memory/region.h"

namespace tx::pool {

// Shared ownership of 64-byte aligned memory. Each block is an allocation of its own, so keeping
// one keeps no other alive. Unlike a shared_ptr it is one word, which C interfaces can carry.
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
// The pool keeps large blocks only while a Keeper exists, whose owner calls trim() now and then.
class CacheUser {
 public:
  CacheUser();
  CacheUser(const CacheUser&) = delete;
  ~CacheUser();

  // Returns the blocks that nobody has asked for lately to the system.
  void trim();
};

// Of the large blocks that are kept for reuse. None is, until this is called.
void set_limit(size_t bytes);
size_t cached_bytes();

// The large block that an address lies in, or an empty allocation.
Allocation allocation_at(const std::byte* address);

}  // namespace tx::pool
