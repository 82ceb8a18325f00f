// The native path for NumPy arrays, which array.h declares, and the allocator that tells the
// registration cache when an array's memory is freed.
//
// Used under the GIL.
#include "memory/registration.h"
#include "python/array.h"

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#define NPY_TARGET_VERSION NPY_1_22_API_VERSION  // for allocators
#include <numpy/arrayobject.h>

namespace tx::numpy {
namespace {

static_assert(NPY_MAXDIMS <= kMaxRank && sizeof(npy_intp) == sizeof(int64_t));

std::array<PyArray_Descr*, std::size(kDtypes)> descriptors;  // never released

PyArrayObject* as_array(nb::handle object) {
  return reinterpret_cast<PyArrayObject*>(object.ptr());
}

// The last array in the chain of bases.
nb::handle root_of(nb::handle ndarray) {
  for (PyObject* base; (base = PyArray_BASE(as_array(ndarray))) && PyArray_Check(base);) {
    ndarray = base;
  }
  return ndarray;
}

// Each array points to the allocator that will free it. `hooked` is NumPy's default allocator,
// `plain`, except that it frees through free_when_unused(). A weak reference would also report the
// free, but would stop the array from being resized.
PyDataMemAllocator plain;
PyDataMem_Handler hooked{"tensorxfer", 1, {}};
PyObject* hooked_capsule;  // never released

void free_hooked(void*, void* memory, size_t size) {
  // The free may run later, without the GIL. That is safe because hooked memory is too large for
  // the cache of small blocks that NumPy guards with the GIL.
  free_when_unused(memory, size,
                   [](void* memory, size_t size) { plain.free(plain.ctx, memory, size); });
}

void* resize_hooked(void* context, void* memory, size_t size) {
  const size_t old_size = FreeHook::size_of(memory);
  if (old_size == 0) return plain.realloc(context, memory, size);
  void* moved = plain.malloc(context, size);
  if (!moved) return nullptr;
  std::memcpy(moved, memory, std::min(size, old_size));
  free_hooked(context, memory, old_size);
  return moved;
}

void make_hooked_allocator() {
  constexpr const char* kCapsuleName = "mem_handler";
  void* handler = PyCapsule_GetPointer(PyDataMem_DefaultHandler, kCapsuleName);
  if (!handler) throw nb::python_error();
  hooked.allocator = plain = static_cast<PyDataMem_Handler*>(handler)->allocator;
  hooked.allocator.realloc = resize_hooked;
  hooked.allocator.free = free_hooked;
  hooked_capsule = own(PyCapsule_New(&hooked, kCapsuleName, nullptr)).release().ptr();
}

}  // namespace

void initialize() {
  if (_import_array() < 0) throw nb::python_error();
  make_hooked_allocator();
  for (const Dtype& dtype : kDtypes) {
    if (dtype.numpy_kind &&
        !PyArray_DescrConverter(to_str(dtype.name).ptr(), &descriptors[&dtype - kDtypes])) {
      throw nb::python_error();
    }
  }
}

bool is_scalar(nb::handle object) { return PyArray_IsScalar(object.ptr(), Generic); }

bool inspect(nb::handle object, Array& array) {
  if (!PyArray_CheckExact(object.ptr())) return false;
  PyArrayObject* ndarray = as_array(object);
  if (!PyArray_ISNUMBER(ndarray) || !PyArray_ISNOTSWAPPED(ndarray)) return false;
  const Dtype* dtype = find_dtype([&](const Dtype& known) {
    return known.numpy_kind == PyArray_DESCR(ndarray)->kind &&
           known.itemsize == PyArray_ITEMSIZE(ndarray);
  });
  if (!dtype) return false;
  inspect_layout(object, array);
  array.library = Library::kNumpy;
  array.dtype = dtype->name;
  array.signs = 0;
  array.storage = {};
  return true;
}

void inspect_layout(nb::handle object, Array& array) {
  if (!PyArray_Check(object.ptr())) throw nb::type_error("an adapter returned no ndarray");
  PyArrayObject* ndarray = as_array(object);
  array.ndarray = object.ptr();
  array.data = PyArray_DATA(ndarray);
  array.itemsize = PyArray_ITEMSIZE(ndarray);
  array.rank = PyArray_NDIM(ndarray);
  array.writable = PyArray_ISWRITEABLE(ndarray);
  for (size_t i = 0; i < array.rank; ++i) {
    array.axes[i] = {PyArray_DIM(ndarray, i), PyArray_STRIDE(ndarray, i)};
  }
}

nb::object hold(nb::handle ndarray) {
  nb::handle owner = root_of(ndarray);
  if (PyObject* base = PyArray_BASE(as_array(owner))) owner = base;
  // A weak reference makes resize() raise even with refcheck=False. A buffer export does the same
  // for mmap.close() and for resizing a bytearray.
  if (PyArray_Check(owner.ptr())) return own(PyWeakref_NewRef(owner.ptr(), nullptr));
  if (!PyObject_CheckBuffer(owner.ptr())) return nb::none();
  if (PyObject* exported = PyMemoryView_FromObject(owner.ptr())) return nb::steal(exported);
  PyErr_Clear();
  return nb::none();
}

Allocation allocation_of(nb::handle ndarray) {
  PyArrayObject* root = as_array(root_of(ndarray));
  PyObject*& handler = reinterpret_cast<PyArrayObject_fields*>(root)->mem_handler;
  const bool owns = PyArray_CHKFLAGS(root, NPY_ARRAY_OWNDATA);
  if (!owns && !PyArray_ISONESEGMENT(root)) return {};
  const bool large = size_t(PyArray_NBYTES(root)) > kLargestUnregistered;
  if (owns && large && handler == PyDataMem_DefaultHandler)
    Py_SETREF(handler, Py_NewRef(hooked_capsule));
  return {reinterpret_cast<uintptr_t>(PyArray_DATA(root)), size_t(PyArray_NBYTES(root)),
          owns && handler == hooked_capsule};
}

nb::object wrap(pool::Block block, const Dtype& dtype, std::span<const int64_t> shape,
                const int64_t* strides) {
  PyArray_Descr* descriptor = descriptors[&dtype - kDtypes];
  Py_INCREF(descriptor);
  nb::object array = own(PyArray_NewFromDescr(&PyArray_Type, descriptor, shape.size(), shape.data(),
                                              strides, block.get(), NPY_ARRAY_CARRAY, nullptr));
  nb::capsule owner(block.release(), [](void* released) noexcept { pool::Block{released}; });
  if (PyArray_SetBaseObject(as_array(array), owner.release().ptr())) throw nb::python_error();
  return array;
}

}  // namespace tx::numpy
