// The native path for torch tensors, which array.h declares. It uses DLPack's C exchange table, so
// tensorxfer is not built against torch.
//
// The table ignores the conj and neg bits, and does not notice a storage that is freed or too
// small. Asking torch through Python would cost more than the rest of a small transfer, and would
// release the GIL for each tensor. So those fields are read in place, at offsets that
// tensorxfer._values.arrays.torch_layout has measured and checked in the running process.
//
// Used under the GIL, except for the deleters, which any thread may call.
#include <atomic>
#include <memory>

#include "memory/local_copy.h"
#include "python/array.h"
#include "python/dlpack.h"
#include "python/threads.h"

namespace tx::torch {
namespace {

struct Adapter {
  size_t impl, storage, keys, counter, version, data, size, deleter, context;  // offsets
  uint64_t conj_key, neg_key;
  bool enabled = false;
  // The rest is set only if there is a native path.
  const dlpack::ExchangeTable* table = nullptr;
  nb::handle tensor_type, parameter_type, int8, uint8;
  nb::handle dtype_name, untyped_storage_name;
} adapter;

template <class T>
T* field(void* object, size_t offset) {
  return reinterpret_cast<T*>(static_cast<std::byte*>(object) + offset);
}

void* impl_of(nb::handle tensor) { return *field<void*>(tensor.ptr(), adapter.impl); }

nb::handle keep_forever(nb::object object) { return object.release(); }

// DLPack reports int1 to int7 as int8, and likewise for unsigned.
bool is_sub_byte_integer(nb::handle tensor, const Dtype& dtype) {
  if (dtype.itemsize != 1 || (dtype.numpy_kind != 'i' && dtype.numpy_kind != 'u')) return false;
  nb::object actual = tensor.attr(adapter.dtype_name);
  return !actual.is(adapter.int8) && !actual.is(adapter.uint8);
}

// The DLPack tensor that keeps a pool block alive while torch uses it. This struct is itself stored
// in a second block of the pool.
struct ExportedBlock {
  dlpack::ManagedTensor managed;
  pool::Block memory;
};

void delete_exported_block(dlpack::ManagedTensor* managed) {
  pool::Block holder(managed->context);
  std::destroy_at(reinterpret_cast<ExportedBlock*>(holder.get()));
}

void call_with_gil(Deleter deleter, void* context) noexcept {
  // If this runs out of memory, the storage's memory is leaked.
  error_of([&] {
    auto owner = std::make_shared<std::unique_ptr<void, Deleter>>(nullptr, deleter);
    owner->reset(context);
    destroy_under_gil(std::move(owner));
  });
}

}  // namespace

void enable(nb::handle module) {
  auto number = [&](const char* name) {
    return nb::cast<uint64_t>(module.attr("LAYOUT").attr(name));
  };
  adapter.impl = number("impl");
  adapter.storage = number("storage");
  adapter.keys = number("keys");
  adapter.counter = number("counter");
  adapter.version = number("version");
  adapter.data = number("data");
  adapter.size = number("size");
  adapter.deleter = number("deleter");
  adapter.context = number("context");
  adapter.conj_key = number("conj_key");
  adapter.neg_key = number("neg_key");
  adapter.enabled = true;
  if (nb::cast<bool>(module.attr("EXCHANGES_DELETERS"))) {
    auto deleter = [&](const char* name) { return reinterpret_cast<Deleter>(number(name)); };
    set_deleters({deleter("plain_deleter"),
                  {deleter("buffer_deleter"), deleter("slice_deleter")},
                  call_with_gil});
  }

  nb::object capsule = module.attr("EXCHANGE_TABLE");
  if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return;
  auto* table = static_cast<dlpack::ExchangeTable*>(nb::borrow<nb::capsule>(capsule).data());
  if (table->version.major != dlpack::kMajorVersion || !table->export_borrowed) return;

  nb::object torch = module.attr("torch");
  adapter.tensor_type = keep_forever(torch.attr("Tensor"));
  adapter.parameter_type = keep_forever(torch.attr("nn").attr("Parameter"));
  adapter.int8 = keep_forever(torch.attr("int8"));
  adapter.uint8 = keep_forever(torch.attr("uint8"));
  adapter.dtype_name = keep_forever(own(PyUnicode_InternFromString("dtype")));
  adapter.untyped_storage_name = keep_forever(own(PyUnicode_InternFromString("untyped_storage")));
  adapter.table = table;
}

StorageFields storage_of(nb::handle tensor) {
  void* storage = adapter.enabled ? *field<void*>(impl_of(tensor), adapter.storage) : nullptr;
  if (!storage) return {};
  return {field<uintptr_t>(storage, adapter.data), field<size_t>(storage, adapter.size),
          field<Deleter>(storage, adapter.deleter), field<void*>(storage, adapter.context)};
}

bool inspect(nb::handle object, Array& array) {
  if (!object.type().is(adapter.tensor_type) && !object.type().is(adapter.parameter_type)) {
    return false;
  }
  uint64_t keys = *field<uint64_t>(impl_of(object), adapter.keys);
  array.storage = storage_of(object);
  if (!array.storage.data || (keys & adapter.neg_key)) return false;

  dlpack::Tensor tensor;
  if (adapter.table->export_borrowed(object.ptr(), &tensor)) {
    PyErr_Clear();
    return false;
  }
  const Dtype* dtype = find_dtype([&](const Dtype& known) {
    return known.code == tensor.code && known.itemsize * 8 == tensor.bits && tensor.lanes == 1;
  });
  bool on_gpu = tensor.device_type == dlpack::kCuda;
  bool on_host = tensor.device_type == dlpack::kCpu || tensor.device_type == dlpack::kCudaHost;
  if (!dtype || !(on_host || on_gpu) || size_t(tensor.rank) > kMaxRank || !*array.storage.data)
    return false;

  array.library = Library::kTorch;
  array.data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  array.dtype = dtype->name;
  array.itemsize = dtype->itemsize;
  array.rank = tensor.rank;
  for (size_t i = 0; i < array.rank; ++i) {
    array.axes[i] = {tensor.shape[i], tensor.strides[i] * dtype->itemsize};
  }
  array.signs = (keys & adapter.conj_key) && dtype->numpy_kind == 'c' ? kNegateImaginary : 0;
  array.writable = true;
  array.device = on_gpu ? tensor.device_id : kHost;
  return !is_sub_byte_integer(object, *dtype);
}

nb::object hold(nb::handle tensor) {
  return own(PyObject_CallMethodNoArgs(tensor.ptr(), adapter.untyped_storage_name.ptr()));
}

nb::object wrap(const pool::Block& block, const Dtype& dtype, std::span<const int64_t> shape,
                const int64_t* byte_strides) {
  if (!adapter.table) return {};
  // torch copies the shape and the strides before it returns.
  std::array<int64_t, kMaxRank> strides;
  int64_t stride = 1;
  for (size_t i = shape.size(); i-- > 0; stride *= std::max<int64_t>(shape[i], 1)) {
    strides[i] = byte_strides ? byte_strides[i] / dtype.itemsize : stride;
  }
  pool::Block holder = pool::allocate(sizeof(ExportedBlock));
  ExportedBlock* exported =
      std::construct_at(reinterpret_cast<ExportedBlock*>(holder.get()),
                        dlpack::ManagedTensor{
                            .version = {dlpack::kMajorVersion, 0},
                            .context = nullptr,
                            .deleter = delete_exported_block,
                            .flags = 0,
                            .tensor = {block.get(), dlpack::kCpu, 0, int32_t(shape.size()),
                                       dtype.code, uint8_t(dtype.itemsize * 8), 1,
                                       const_cast<int64_t*>(shape.data()), strides.data(), 0},
                        },
                        block);
  exported->managed.context = holder.release();
  void* tensor = nullptr;
  if (adapter.table->import_owned(&exported->managed, &tensor)) throw nb::python_error();
  return nb::steal(static_cast<PyObject*>(tensor));
}

uint32_t* version_counter_of(nb::handle tensor) {
  void* counter = *field<void*>(impl_of(tensor), adapter.counter);
  return counter ? field<uint32_t>(counter, adapter.version) : nullptr;
}

// As torch.autograd.graph.increment_version does.
void mark_written(nb::handle tensor) {
  if (uint32_t* counter = version_counter_of(tensor)) ++std::atomic_ref(*counter);
}

}  // namespace tx::torch
