// Describes an array of any library for flatten(), and declares the native paths for NumPy and
// torch.
//
// Each native path handles the common case in C++ and declines the rest, which the Python code in
// tensorxfer._values.arrays then handles.
//
// Used under the GIL.
#pragma once

#include <array>
#include <optional>

#include "memory/pool.h"
#include "memory/region.h"
#include "protocol/manifest.h"
#include "python/interpreter.h"

namespace tx {

struct Array {
  Library library;
  const void* data;
  std::string_view dtype;
  size_t itemsize;
  size_t rank;
  std::array<Axis, kMaxRank> axes;
  uint32_t signs;
  bool writable;
  StorageFields storage;  // set if the memory can move
  PyObject* ndarray = nullptr;
  int device = kHost;
};

// The dtypes that have a native path, with their DLPack codes.
struct Dtype {
  std::string_view name;
  uint8_t code;
  uint8_t itemsize;
  char numpy_kind;  // 0 if NumPy has no such dtype of its own
};

// clang-format off
inline constexpr Dtype kDtypes[] = {
    {"float32", 2, 4, 'f'}, {"bfloat16", 4, 2, 0},   {"float16", 2, 2, 'f'}, {"float64", 2, 8, 'f'},
    {"int64", 0, 8, 'i'},   {"int32", 0, 4, 'i'},    {"int16", 0, 2, 'i'},   {"int8", 0, 1, 'i'},
    {"uint64", 1, 8, 'u'},  {"uint32", 1, 4, 'u'},   {"uint16", 1, 2, 'u'},  {"uint8", 1, 1, 'u'},
    {"bool", 6, 1, 'b'},    {"complex64", 5, 8, 'c'}, {"complex128", 5, 16, 'c'},
    {"float8_e4m3fn", 10, 1, 0}, {"float8_e5m2", 12, 1, 0},
};
// clang-format on

template <class Predicate>
const Dtype* find_dtype(Predicate matches) {
  for (const Dtype& dtype : kDtypes) {
    if (matches(dtype)) return &dtype;
  }
  return nullptr;
}

namespace numpy {

void initialize();
bool is_scalar(nb::handle object);
// Fills in `array`. Returns false unless the object is a plain ndarray with one of kDtypes.
bool inspect(nb::handle object, Array& array);
// Fills in the memory and layout of any ndarray.
void inspect_layout(nb::handle ndarray, Array& array);
// Returns an object that, while it lives, keeps the array's memory from being resized or unmapped.
nb::object hold(nb::handle ndarray);
// Returns the allocation behind an array for which hold() has been called. If NumPy's own allocator
// made it, and it is large enough to be registered, this also makes it hookable.
Allocation allocation_of(nb::handle ndarray);
// Makes an ndarray that owns `block`. `dtype` must have a numpy_kind. `strides` are in bytes, and
// are null for a contiguous array.
nb::object wrap(pool::Block block, const Dtype& dtype, std::span<const int64_t> shape,
                const int64_t* strides = nullptr);

}  // namespace numpy

namespace torch {

// Called when tensorxfer._values.arrays.torch is imported. Until then inspect() and wrap() decline.
void enable(nb::handle adapter);
// Fills in `array`. Returns false unless the object is a plain Tensor or Parameter that the native
// path can read.
bool inspect(nb::handle object, Array& array);
// Returns pointers to the fields of the tensor's storage, or nulls if they are unknown.
StorageFields storage_of(nb::handle tensor);
// Returns an object that keeps the fields from storage_of() valid.
nb::object hold(nb::handle tensor);
// Like numpy::wrap(), for a CPU tensor. Returns a null object if it declines.
nb::object wrap(const pool::Block& block, const Dtype& dtype, std::span<const int64_t> shape,
                const int64_t* strides);
// Returns autograd's version counter, or null for an inference tensor, which has none.
uint32_t* version_counter_of(nb::handle tensor);
// Tells autograd that the tensor has been written to.
void mark_written(nb::handle tensor);

}  // namespace torch
}  // namespace tx
