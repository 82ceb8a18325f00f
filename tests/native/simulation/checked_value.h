// The values that the simulation transfers. Every byte follows from the value's serial number, so a
// result can be checked in full.
//
// Once the library may no longer touch a value's memory, the simulation poisons that memory.
// AddressSanitizer then reports any access by the core, and a simulated read by the kernel or a
// network card gets garbage. Single-threaded.
#pragma once

#include <sanitizer/allocator_interface.h>

#include "fake_fabric.h"
#include "value.h"

namespace tx::test {

// A fence on a fake GPU stream, which passes after a given number of polls.
class FakeFence final : public Fence {
 public:
  explicit FakeFence(uint64_t polls) : polls_(polls) {}
  bool passed() const override { return polls_ == 0 || --polls_ == 0; }

 private:
  mutable uint64_t polls_;
};

// A list whose first item is a serial number and whose other items are tensors. Each of those
// tensors has kRows rows of pseudo-random bytes.
class CheckedValue {
 public:
  static constexpr size_t kRows = 4, kLongestRow = 640 * KiB;

  struct Tensor {
    size_t row_size;
    bool inlined;
    // Only the last tensor can be a twin. It then has the size of the one before it, and in `into`
    // the two may be tied.
    enum class Twin { kNo, kEqual, kDifferent } twin = Twin::kNo;
  };
  using Schema = std::vector<Tensor>;  // the tensors after the serial number

  // The odds that a tensor is on the GPU, and that its allocation is padded to be large enough to
  // register.
  struct Odds {
    uint64_t on_gpu = 0, registrable = 0;
  };

  // All bytes start as zero.
  CheckedValue(const Schema& schema, Random& random, Odds odds, bool may_tie = false)
      : schema(schema),
        tied(may_tie && schema.back().twin != Tensor::Twin::kNo),
        storages_(schema.size() - tied) {
    const uint32_t list = value_.add(Kind::kList);
    value_.add_tensor({.shape = {}, .itemsize = sizeof(uint64_t), .inlined = true});
    for (size_t i = 0; i < tensor_count(); ++i) {
      const auto layout = random.one_in(3)
                              ? random.pick({Value::Layout::kGapped, Value::Layout::kIndexed})
                              : Value::Layout::kContiguous;
      const int device = !schema[i].inlined && random.one_in(odds.on_gpu) ? 0 : kHost;
      const size_t spare = random.one_in(odds.registrable) ? kLargestUnregistered : 0;
      value_.add_tensor(
          {{kRows, int64_t(schema[i].row_size)}, 1, layout, schema[i].inlined, 0, device, spare});
      Region& region = value_.payload.regions.back();
      __asan_poison_memory_region(region.view.data + memory_of(i).size, spare);
      Storage& storage = storages_[i];
      storage = {reinterpret_cast<uintptr_t>(region.view.data), memory_of(i).size + spare,
                 random.one_in(4) ? free_without_hook : free_hookable};
      region.track({&storage.data, &storage.size, &storage.deleter,
                    reinterpret_cast<void**>(&storage.data)});
      if (device != kHost) value_.payload.fence = std::make_shared<FakeFence>(random.below(6));
    }
    if (tied) value_.add(Kind::kTensor, tensor_count());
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

  // Stands in for the deleter of torch's CPU allocator, which the free hook may replace. It poisons
  // the memory instead of freeing it.
  static void free_hookable(void* memory) {
    on_free(reinterpret_cast<uintptr_t>(memory));
    __asan_poison_memory_region(memory, __sanitizer_get_allocated_size(memory));
  }
  static inline std::function<void(uintptr_t)> on_free;

  const Payload& payload() const { return value_.payload; }
  size_t tensor_count() const { return storages_.size(); }
  // Whether it ties two tensors for which every message has different values.
  bool fits_no_message() const { return tied && schema.back().twin == Tensor::Twin::kDifferent; }

  void fill(uint64_t serial) {
    std::memcpy(value_.memory[0].bytes.get(), &serial, sizeof serial);
    for (size_t i = 0; i < tensor_count(); ++i) {
      for (size_t row = 0; row < kRows; ++row) {
        std::memcpy(row_at(i, row), pattern(serial, original_of(i), row), schema[i].row_size);
      }
    }
  }

  // Returns the serial number that the contents match. Returns 0 if any byte is wrong, or if a gap
  // between rows has been written.
  uint64_t serial() const {
    uint64_t serial;
    std::memcpy(&serial, value_.memory[0].bytes.get(), sizeof serial);
    for (size_t i = 0; i < tensor_count(); ++i) {
      const size_t size = schema[i].row_size, gap = memory_of(i).size / kRows - size;
      for (size_t row = 0; row < kRows; ++row) {
        if (std::memcmp(row_at(i, row), pattern(serial, original_of(i), row), size)) return 0;
        if (!all_zero(row_at(i, row) + size, gap)) return 0;
      }
    }
    return serial;
  }

  // Like serial(), for a value that was received into new tensors.
  static uint64_t serial_in(const IncomingMessage& message) {
    uint64_t serial;
    std::memcpy(&serial, message.blocks[0].get(), sizeof serial);
    for (size_t i = 0; i + 1 < message.blocks.size(); ++i) {
      const size_t size = message.manifest.tensors[i + 1].size / kRows;
      for (size_t row = 0; row < kRows; ++row) {
        const std::byte* bytes = message.blocks[i + 1].get() + row * size;
        const bool may_be_twin = i > 0 && i + 2 == message.blocks.size();
        if (std::memcmp(bytes, pattern(serial, i, row), size) &&
            (!may_be_twin || std::memcmp(bytes, pattern(serial, i - 1, row), size))) {
          return 0;
        }
      }
    }
    return serial;
  }

  bool untouched() const {
    return std::ranges::all_of(value_.memory, [](const Value::Memory& memory) {
      return all_zero(memory.bytes.get(), memory.size);
    });
  }

  bool contains(uintptr_t address) const {
    return std::ranges::any_of(value_.memory, [&](const Value::Memory& memory) {
      return address - reinterpret_cast<uintptr_t>(memory.bytes.get()) < memory.size;
    });
  }

  void poison() {
    for (const Value::Memory& memory : value_.memory) poison_memory(memory);
  }

  // Undoes poison(), so that the memory can be sent again. Only valid before drop_reference().
  void unpoison() {
    for (const Value::Memory& memory : value_.memory) {
      __asan_unpoison_memory_region(memory.bytes.get(), memory.size);
    }
  }

  // Drops the application's reference. The memory is freed once no lease refers to it either.
  void drop_reference() { keep_alive_.reset(); }
  bool has_reference() const { return bool(keep_alive_); }
  bool is_freed() const { return value_.payload.keep_alive.expired(); }

  // Frees a tensor's memory as torch's storage.resize_(0) does, which may happen at any time. With
  // `at_once`, the memory is poisoned even if the free is deferred. That is right for a run with no
  // transport and no GPU: only those need the deferral, since a CPU copy checks the storage before
  // each slice.
  void resize_to_zero(size_t tensor, bool at_once) {
    Storage& storage = storages_[tensor];
    if (std::exchange(storage.size, 0) > 0 && storage.deleter != free_without_hook) {
      storage.deleter(reinterpret_cast<void*>(storage.data));
    }
    if (at_once) poison_memory(memory_of(tensor));
    resized = true;
  }

  const Schema& schema;
  const bool tied;
  bool resized = false;

 private:
  struct Storage {
    uintptr_t data;
    size_t size;
    Deleter deleter;
  };

  // The deleter of another allocator, which cannot be hooked. Its memory stays mapped after a
  // resize.
  static void free_without_hook(void* memory) { free_hookable(memory); }

  size_t original_of(size_t tensor) const {
    return tensor - (schema[tensor].twin == Tensor::Twin::kEqual);
  }

  const Value::Memory& memory_of(size_t tensor) const { return value_.memory[tensor + 1]; }

  std::byte* row_at(size_t tensor, size_t row) const {
    const std::vector<Axis>& axes = value_.payload.regions[tensor + 1].view.axes;
    if (!axes.empty() && axes.front().indices) row = axes.front().indices[row];
    return memory_of(tensor).bytes.get() + row * (memory_of(tensor).size / kRows);
  }

  static void poison_memory(const Value::Memory& memory) {
    __asan_poison_memory_region(memory.bytes.get(), memory.size);
  }

  static bool all_zero(const std::byte* bytes, size_t size) {
    return size == 0 || (bytes[0] == std::byte{0} && !std::memcmp(bytes, bytes + 1, size - 1));
  }

  // Returns the expected bytes of a row. Each row is taken from its own offset in one long
  // pseudo-random string.
  static const char* pattern(uint64_t serial, size_t tensor, size_t row) {
    static const std::string pattern = [] {
      std::string pattern;
      for (Random random(0); pattern.size() < 2 * kLongestRow;) pattern += bytes_of(random.next());
      return pattern;
    }();
    return pattern.data() + Random(serial << 16 | tensor << 8 | row).below(kLongestRow);
  }

  Value value_;
  std::vector<Storage> storages_;
  std::shared_ptr<void> keep_alive_;
};

}  // namespace tx::test
