// Region: a tensor's memory, with the means to detect that the memory has been moved or freed.
//
// A torch storage's memory can be freed or moved while its tensor is alive. That always changes the
// storage's data pointer or size, which any thread can read without the GIL. A Region checks both
// before its memory is touched and again at the end, and a FreeGuard keeps the memory allocated in
// between. Every copy first checks intact(), which is false without a guard, so no copy can run
// unprotected.
//
// Any thread may call the const methods. The others need exclusive use of the Region.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include "memory/storage.h"
#include "memory/strided.h"

namespace tx {

constexpr int kHost = -1;  // in place of a GPU's ordinal

// A whole piece of memory, as its allocator handed it out.
struct Allocation {
  uintptr_t start = 0;
  size_t size = 0;
  bool hookable = false;  // its free goes through free_when_unused()
};

class Region {
 public:
  Region() = default;
  explicit Region(View memory) : view(std::move(memory)) {}

  // Ties the region to a torch storage. False if the view already reaches outside the storage.
  bool track(StorageFields storage) {
    storage_ = storage;
    base_ = load(storage.data);
    needed_ = reinterpret_cast<uintptr_t>(view.data) - base_ + view.bounds().second;
    return is_in_storage();
  }

  bool on_gpu() const { return device != kHost; }
  // Whether the memory belongs to a tracked storage, and so can be moved or freed at any time.
  bool movable() const { return storage_.data != nullptr; }

  // Whether the memory is safe to touch: it cannot move, or it is held and is still the tensor's.
  bool intact() const { return !movable() || (guard_ && is_in_storage()); }
  // Like intact(), for a caller that has a GlobalFreeGuard and so need not call hold().
  bool is_intact_under(const GlobalFreeGuard&) const {
    if (movable()) storage_.hook();
    return !has_moved();
  }
  // This check needs no guard, so it suits only memory that will not be touched again.
  bool has_moved() const { return movable() && !is_in_storage(); }

  // Points the view at the storage's current memory. False if the view no longer fits in it.
  bool rebase() {
    if (!movable()) return true;
    uintptr_t base = load(storage_.data);
    view.data = reinterpret_cast<std::byte*>(reinterpret_cast<uintptr_t>(view.data) - base_ + base);
    if (std::exchange(base_, base) != base) guard_.reset();
    return base != 0 && is_in_storage();
  }

  // Calls rebase(), and keeps that memory allocated for as long as this region or a copy of it
  // exists. Returns whether the region is intact.
  bool hold() {
    if (!rebase()) return false;
    if (movable() && !guard_) guard_ = std::make_shared<FreeGuard>(storage_);
    return intact();
  }

  // The range from its lowest byte to its highest.
  Allocation bounds() const {
    const auto [low, high] = view.bounds();
    return {reinterpret_cast<uintptr_t>(view.data) + low, size_t(high - low)};
  }
  // The allocation that the region lies in; empty if unknown. A movable region must be held first.
  Allocation allocation() const {
    if (!movable()) return array_allocation;
    Allocation whole{base_, load(storage_.size), storage_.is_hookable()};
    return intact() ? whole : Allocation{};
  }

  View view;
  int device = kHost;
  int pinned_by = kHost;        // the GPU whose context has pinned all of this host memory
  Allocation array_allocation;  // set if the memory is a NumPy array's
  bool share = false;  // a receiver is to get this memory of the shared pool, and not a copy
  uint32_t* version_counter = nullptr;  // autograd's, if peers may write to a torch tensor

 private:
  template <class T>
  static T load(const T* field) {
    return __atomic_load_n(field, __ATOMIC_ACQUIRE);
  }

  bool is_in_storage() const {
    return load(storage_.data) == base_ && load(storage_.size) >= needed_;
  }

  StorageFields storage_;
  uintptr_t base_ = 0;  // the storage's data pointer when `view` was last updated
  size_t needed_ = 0;   // the smallest storage size that contains the view
  std::shared_ptr<FreeGuard> guard_;
};

}  // namespace tx
