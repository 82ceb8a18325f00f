// Keeping memory in place while it is copied or registered. Thread-safe.
//
// Holding a torch storage does not hold its memory: resize_() and share_memory_() free it with no
// notice, and a publisher cannot know that a fetch is running. So the storage's deleter is
// exchanged for one that puts the free off while a Reprieve exists, and otherwise frees at once.
// NumPy's allocator and the receive pool can be led through the same door.
//
// That is done only to memory from torch's plain CPU allocator, whose deleter takes the memory's
// own address. Other memory cannot be resized, or goes back to a cache that keeps it mapped.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace tx {

using Deleter = void (*)(void*);
using SizedDeleter = void (*)(void*, size_t);

// Where a storage keeps these. Whoever makes one keeps the storage alive.
struct StorageFields {
  const uintptr_t* data = nullptr;
  const size_t* size = nullptr;
  Deleter* deleter = nullptr;

  // Whether its free goes through free_when_unused().
  bool hooked() const;
};

// Called once, before any Reprieve is made.
void set_plain_deleter(Deleter plain);

// Calls `deleter` now, or when the memory's last Reprieve or Watch ends.
void free_when_unused(void* memory, size_t size, SizedDeleter deleter);

class Reprieve {
 public:
  // It is in time if the storage still has `memory` afterwards.
  Reprieve(const StorageFields& storage, uintptr_t memory);
  Reprieve(const Reprieve&) = delete;
  ~Reprieve();

 private:
  void* memory_;
};

// A reprieve with no end in sight. When the memory is freed, `on_freed` hears of it, on that thread
// and under a lock, and should have the Watch ended soon. A forked child has no watches.
class Watch {
 public:
  Watch(uintptr_t memory, size_t size, std::function<void(uintptr_t)> on_freed);
  Watch(const Watch&) = delete;
  ~Watch();

  // The size that the memory is watched with, or 0.
  static size_t size_of(void* memory);

 private:
  void* memory_;
  unsigned generation_;
};

}  // namespace tx
