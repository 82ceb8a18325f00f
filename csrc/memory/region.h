// A tensor's memory, and how to tell that it has moved.
//
// A torch storage's memory can be freed or moved under a live tensor. What that cannot hide is the
// storage's own pointer and size, which any thread can read without the GIL. A Region checks them
// before its memory is touched, and again at the end; a Reprieve covers the time in between. Every
// copy asks intact() first, which needs a reprieve to be true, so none can run unprotected.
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

  // Starts watching the storage. False if the view reaches outside it already.
  bool track(StorageFields storage) {
    storage_ = storage;
    base_ = load(storage.data);
    needed_ = reinterpret_cast<uintptr_t>(view.data) - base_ + view.bounds().second;
    return is_in_storage();
  }

  bool on_gpu() const { return device != kHost; }
  bool movable() const { return storage_.data != nullptr; }

  // Whether its memory is held, and is still the tensor's.
  bool intact() const { return !movable() || (guard_ && is_in_storage()); }
  bool intact_under(const GlobalFreeGuard&) const {
    if (movable()) storage_.hook();
    return !has_moved();
  }
  // For memory that will not be touched again.
  bool has_moved() const { return movable() && !is_in_storage(); }

  // Points the view at where the storage is now. False if the storage no longer holds all of it.
  bool follow() {
    if (!movable()) return true;
    uintptr_t base = load(storage_.data);
    view.data = reinterpret_cast<std::byte*>(reinterpret_cast<uintptr_t>(view.data) - base_ + base);
    if (std::exchange(base_, base) != base) guard_.reset();
    return base != 0 && is_in_storage();
  }

  // Follows, and keeps that memory valid for as long as this region, or a copy of it, exists.
  bool hold() {
    if (!follow()) return false;
    if (movable() && !guard_) guard_ = std::make_shared<FreeGuard>(storage_);
    return intact();
  }

  // The allocation that it lies in; empty if that is unknown. A movable region must be held.
  Allocation allocation() const {
    if (!movable()) return array_allocation;
    Allocation whole{base_, load(storage_.size), storage_.is_hookable()};
    return intact() ? whole : Allocation{};
  }

  View view;
  int device = kHost;
  int pinned_by = kHost;        // the GPU whose context has pinned all of this host memory
  Allocation array_allocation;  // of a NumPy array

 private:
  template <class T>
  static T load(const T* field) {
    return __atomic_load_n(field, __ATOMIC_ACQUIRE);
  }

  bool is_in_storage() const {
    return load(storage_.data) == base_ && load(storage_.size) >= needed_;
  }

  StorageFields storage_;
  uintptr_t base_ = 0;
  size_t needed_ = 0;
  std::shared_ptr<FreeGuard> guard_;
};

}  // namespace tx
