// Declares the part of DLPack 1.x's binary interface that tensorxfer uses, including its C exchange
// table, so that a build needs no DLPack header. tests/transports/test_declarations.py compares
// these declarations with the real header.
// See https://dmlc.github.io/dlpack/latest/c_api.html
//
// These are plain declarations. The table's functions are called under the GIL.
#pragma once

#include <cstdint>

namespace tx::dlpack {

constexpr uint32_t kMajorVersion = 1;
constexpr int32_t kCpu = 1, kCuda = 2, kCudaHost = 3;

struct Version {
  uint32_t major, minor;
};

struct Tensor {
  void* data;
  int32_t device_type, device_id;
  int32_t rank;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t* shape;
  int64_t* strides;  // in elements
  uint64_t byte_offset;
};

struct ManagedTensor {
  Version version;
  void* context;
  void (*deleter)(ManagedTensor*);
  uint64_t flags;
  Tensor tensor;
};

// The functions return 0, or -1 with a Python error set.
struct ExchangeTable {
  Version version;
  const void* older_table;
  const void* allocate;
  const void* export_owned;
  int (*import_owned)(ManagedTensor* tensor, void** python_object);
  int (*export_borrowed)(void* python_object, Tensor* tensor);  // may be null
};

}  // namespace tx::dlpack
