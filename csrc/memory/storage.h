// Keeping memory in place while it is copied or registered. Thread-safe.
//
// Holding a torch storage does not hold its memory: resize_() and share_memory_() free it with no
// notice, and a publisher cannot know that a fetch is running. So the storage's deleter is
// exchanged for one that puts the free off while a Reprieve exists, and otherwise frees at once.
// NumPy's allocator and the receive pool can be led through the same door.
//
// Only the deleters that set_deleters() names are exchanged. torch tells shared, pinned and GPU
// memory by its deleter; the first cannot be moved, and the others go back to a cache.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>

namespace tx {

using Deleter = void (*)(void*);
using SizedDeleter = void (*)(void*, size_t);

// Where a storage keeps these. Whoever makes one keeps the storage alive.
struct StorageFields {
  const uintptr_t* data = nullptr;
  const size_t* size = nullptr;
  Deleter* deleter = nullptr;
  void* const* context = nullptr;  // the deleter's argument

  // Exchanges the deleter, if it is one that may be.
  void hook() const;
  // Whether free_when_unused() will be called with the address of its memory.
  bool is_hookable() const;
};

// Any of these may be null.
struct Deleters {
  // The CPU allocator's. It takes the memory's address, and any thread may call it.
  Deleter plain = nullptr;
  // Those of storages over another owner's memory, such as NumPy's. They may need the GIL, so a
  // free that was put off is handed to `call_with_gil`.
  std::array<Deleter, 2> borrowed = {};
  void (*call_with_gil)(Deleter, void* context) noexcept = nullptr;
};

// Called once, before any storage is hooked.
void set_deleters(const Deleters& deleters);

// Calls `deleter` now, or when the memory's last Reprieve or Watch ends.
void free_when_unused(void* memory, size_t size, SizedDeleter deleter);

class FreeGuard {
 public:
  // It covers the memory that the storage has both before and after this call.
  explicit FreeGuard(const StorageFields& storage);
  FreeGuard(const FreeGuard&) = delete;
  ~FreeGuard();

 private:
  void* const context_;
};

// A reprieve for all hooked storages at once: their frees wait for it. For a short copy to many
// tensors it is far cheaper than one for each. Its thread must not make or end any other meanwhile.
class GlobalFreeGuard {
 public:
  GlobalFreeGuard();

 private:
  const std::lock_guard<std::mutex> lock_;
};

// A reprieve with no end in sight. When the memory is freed, `on_freed` hears of it, on that thread
// and under a lock, and should have the Watch ended soon. A forked child has no watches.
class FreeHook {
 public:
  FreeHook(uintptr_t memory, size_t size, std::function<void(uintptr_t)> on_freed);
  FreeHook(const FreeHook&) = delete;
  ~FreeHook();

  // The size that the memory is watched with, or 0.
  static size_t size_of(void* memory);

 private:
  void* memory_;
  unsigned generation_;
};

}  // namespace tx
