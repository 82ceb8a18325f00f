// Defers the freeing of memory while it is being copied or is registered.
//
// Holding a torch storage does not hold its memory: resize_() and share_memory_() free it with no
// notice, and a publisher cannot know that a fetch is running. So the storage is hooked: its
// deleter is replaced by one that defers the free while a FreeGuard or a FreeHook exists for the
// memory, and otherwise frees at once. NumPy's allocator and the receive pool get the same effect
// by calling free_when_unused().
//
// Only the deleters that set_deleters() names are replaced. torch recognises shared, pinned and GPU
// memory by its deleter, so those deleters stay. Shared memory cannot be moved, and freed pinned or
// GPU memory goes back to torch's cache. Thread-safe.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>

namespace tx {

using Deleter = void (*)(void*);
using SizedDeleter = void (*)(void*, size_t);

// Pointers to the fields of a torch storage. Whoever makes a StorageFields keeps the storage alive.
struct StorageFields {
  const uintptr_t* data = nullptr;
  const size_t* size = nullptr;
  Deleter* deleter = nullptr;
  void* const* context = nullptr;  // the deleter's argument

  // Replaces the deleter, if it is one of those that set_deleters() named.
  void hook() const;
  // Whether the free will call free_when_unused() with the memory's address, as a FreeHook needs.
  bool is_hookable() const;
};

// The deleters of torch's that may be replaced. Any of them may be null.
struct Deleters {
  // The CPU allocator's deleter. It takes the memory's address, and any thread may call it.
  Deleter plain = nullptr;
  // The deleters of storages that wrap another object's memory, such as a NumPy array's. They may
  // need the GIL, so a deferred free is handed to `call_with_gil`.
  std::array<Deleter, 2> borrowed = {};
  void (*call_with_gil)(Deleter, void* context) noexcept = nullptr;
};

// Called once, before any storage is hooked.
void set_deleters(const Deleters& deleters);

// Calls `deleter` at once, or else when the memory's last FreeGuard or FreeHook is destroyed.
void free_when_unused(void* memory, size_t size, SizedDeleter deleter);

// Defers the free of one storage's memory for as long as the guard exists.
class FreeGuard {
 public:
  // The guard protects the memory only if the storage has that memory both before and after this
  // call, so the caller checks the storage again afterwards.
  explicit FreeGuard(const StorageFields& storage);
  FreeGuard(const FreeGuard&) = delete;
  ~FreeGuard();

 private:
  void* const context_;
};

// Blocks the frees of all hooked storages while it exists. For a short copy to many tensors it is
// far cheaper than a FreeGuard for each. It holds a lock, so meanwhile its thread must not create
// or destroy any other guard or hook.
class GlobalFreeGuard {
 public:
  GlobalFreeGuard();

 private:
  const std::lock_guard<std::mutex> lock_;
};

// Defers an allocation's free indefinitely, and reports when the application frees it. `on_freed`
// is then called on the freeing thread, under a lock, and should arrange for the FreeHook to be
// destroyed soon, which really frees the memory. Hooks have no effect in a forked child.
class FreeHook {
 public:
  FreeHook(uintptr_t memory, size_t size, std::function<void(uintptr_t)> on_freed);
  FreeHook(const FreeHook&) = delete;
  ~FreeHook();

  // The size that was recorded for hooked memory, or 0 if the memory has no hook.
  static size_t size_of(void* memory);

 private:
  void* memory_;
  unsigned generation_;
};

}  // namespace tx
