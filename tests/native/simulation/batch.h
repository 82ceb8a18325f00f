// The simulation's values, whose every byte tells whether it is right.
//
// Once the library has no more right to a batch's memory, that is poisoned: AddressSanitizer then
// stops the first read or write, and what the kernel may still read there is junk.
#pragma once

#include <sanitizer/allocator_interface.h>

#include "fabric.h"
#include "value.h"

namespace tx::test {

// A stream's work, which ends after some polls.
class Countdown final : public Fence {
 public:
  explicit Countdown(uint64_t polls) : polls_(polls) {}
  bool passed() const override { return polls_ == 0 || --polls_ == 0; }

 private:
  mutable uint64_t polls_;
};

// A list of a serial number and some tensors. Each tensor has kRows rows of noise.
class Batch {
 public:
  static constexpr size_t kRows = 4, kLongestRow = 640 * KiB;

  struct Tensor {
    size_t row_size;
    bool inlined;
  };
  using Form = std::vector<Tensor>;

  // The odds that a tensor is on the GPU, and that it is part of an allocation worth registering.
  struct Odds {
    uint64_t on_gpu = 0, registrable = 0;
  };

  // It starts as zeros.
  Batch(const Form& form, Dice& dice, Odds odds) : form(form), storages_(form.size()) {
    const uint32_t list = value_.add(Kind::kList);
    value_.add_tensor({.shape = {}, .itemsize = sizeof(uint64_t), .inlined = true});
    for (size_t i = 0; i < form.size(); ++i) {
      const auto layout = dice.one_in(4) ? Value::Layout::kGapped : Value::Layout::kContiguous;
      const int device = !form[i].inlined && dice.one_in(odds.on_gpu) ? 0 : kHost;
      const size_t spare = dice.one_in(odds.registrable) ? kLargestUnregistered : 0;
      value_.add_tensor(
          {{kRows, int64_t(form[i].row_size)}, 1, layout, form[i].inlined, 0, device, spare});
      Region& region = value_.payload.regions.back();
      __asan_poison_memory_region(region.view.data + memory_of(i).size, spare);
      Storage& storage = storages_[i];
      storage = {reinterpret_cast<uintptr_t>(region.view.data), memory_of(i).size + spare,
                 dice.one_in(4) ? free_without_hook : free_plainly};
      region.watch({&storage.data, &storage.size, &storage.deleter,
                    reinterpret_cast<void**>(&storage.data)});
      if (device != kHost) value_.payload.fence = std::make_shared<Countdown>(dice.below(6));
    }
    value_.close(list);
    keep_alive_ = {storages_.data(), [storages = std::span(storages_)](void*) {
                     for (const Storage& storage : storages) {
                       if (storage.deleter == free_without_hook || storage.size > 0) {
                         storage.deleter(reinterpret_cast<void*>(storage.data));
                       }
                     }
                   }};
    value_.payload.keep_alive = keep_alive_;
  }

  // The deleter that the free hook may take the place of. The memory is only poisoned.
  static void free_plainly(void* memory) {
    on_free(reinterpret_cast<uintptr_t>(memory));
    __asan_poison_memory_region(memory, __sanitizer_get_allocated_size(memory));
  }
  static inline std::function<void(uintptr_t)> on_free;

  const Payload& payload() const { return value_.payload; }

  void fill(uint64_t serial) {
    std::memcpy(value_.memory[0].bytes.get(), &serial, sizeof serial);
    for (size_t i = 0; i < form.size(); ++i) {
      for (size_t row = 0; row < kRows; ++row) {
        std::memcpy(row_at(i, row), noise(serial, i, row), form[i].row_size);
      }
    }
  }

  // The serial number that it was filled with, or 0 if it is torn or a gap has been written.
  uint64_t serial() const {
    uint64_t serial;
    std::memcpy(&serial, value_.memory[0].bytes.get(), sizeof serial);
    for (size_t i = 0; i < form.size(); ++i) {
      const size_t size = form[i].row_size, gap = memory_of(i).size / kRows - size;
      for (size_t row = 0; row < kRows; ++row) {
        if (std::memcmp(row_at(i, row), noise(serial, i, row), size)) return 0;
        if (!all_zero(row_at(i, row) + size, gap)) return 0;
      }
    }
    return serial;
  }

  // Likewise, of one that has arrived in new tensors.
  static uint64_t serial_in(const IncomingMessage& message) {
    uint64_t serial;
    std::memcpy(&serial, message.blocks[0].get(), sizeof serial);
    for (size_t i = 0; i + 1 < message.blocks.size(); ++i) {
      const size_t size = message.manifest.tensors[i + 1].size / kRows;
      for (size_t row = 0; row < kRows; ++row) {
        const std::byte* bytes = message.blocks[i + 1].get() + row * size;
        if (std::memcmp(bytes, noise(serial, i, row), size)) return 0;
      }
    }
    return serial;
  }

  bool untouched() const {
    return std::ranges::all_of(value_.memory, [](const Value::Memory& memory) {
      return all_zero(memory.bytes.get(), memory.size);
    });
  }

  bool references(uintptr_t address) const {
    return std::ranges::any_of(value_.memory, [&](const Value::Memory& memory) {
      return address - reinterpret_cast<uintptr_t>(memory.bytes.get()) < memory.size;
    });
  }

  void copy_to_blocks() {
    for (const Value::Memory& memory : value_.memory) poison(memory);
  }

  // Undoes copy_to_blocks(), for memory that has not been let go of.
  void use_again() {
    for (const Value::Memory& memory : value_.memory) {
      __asan_unpoison_memory_region(memory.bytes.get(), memory.size);
    }
  }

  // Drops the application's reference. The memory is freed once no lease has one either.
  void let_go() { keep_alive_.reset(); }
  bool is_kept() const { return bool(keep_alive_); }
  bool is_freed() const { return value_.payload.keep_alive.expired(); }

  // As torch's storage.resize_(0) does, at any time. A copy checks the storage before each slice,
  // so only a transport or a GPU needs the free to be put off.
  void lose_memory(size_t tensor, bool at_once) {
    Storage& storage = storages_[tensor];
    if (std::exchange(storage.size, 0) > 0 && storage.deleter != free_without_hook) {
      storage.deleter(reinterpret_cast<void*>(storage.data));
    }
    if (at_once) poison(memory_of(tensor));
    lost_memory = true;
  }

  const Form& form;
  bool lost_memory = false;

 private:
  struct Storage {
    uintptr_t data;
    size_t size;
    Deleter deleter;
  };

  // Of another allocator, which keeps the memory mapped after a resize.
  static void free_without_hook(void* memory) { free_plainly(memory); }

  const Value::Memory& memory_of(size_t tensor) const { return value_.memory[tensor + 1]; }

  std::byte* row_at(size_t tensor, size_t row) const {
    return memory_of(tensor).bytes.get() + row * (memory_of(tensor).size / kRows);
  }

  static void poison(const Value::Memory& memory) {
    __asan_poison_memory_region(memory.bytes.get(), memory.size);
  }

  static bool all_zero(const std::byte* bytes, size_t size) {
    return size == 0 || (bytes[0] == std::byte{0} && !std::memcmp(bytes, bytes + 1, size - 1));
  }

  // Each row is a different stretch of one long run of noise.
  static const char* noise(uint64_t serial, size_t tensor, size_t row) {
    static const std::string noise = [] {
      std::string noise;
      for (Dice dice(0); noise.size() < 2 * kLongestRow;) noise += bytes_of(dice.roll());
      return noise;
    }();
    return noise.data() + Dice(serial << 16 | tensor << 8 | row).below(kLongestRow);
  }

  Value value_;
  std::vector<Storage> storages_;
  std::shared_ptr<void> keep_alive_;
};

}  // namespace tx::test
