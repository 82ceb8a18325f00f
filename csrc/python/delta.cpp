#include "python/delta.h"

#include <nanobind/ndarray.h>

#include <vector>

#include "base/error.h"
#include "memory/delta.h"
#include "transport/common/cuda/changes.h"

namespace tx {
namespace {

template <class T, class Shape = nb::ndim<1>>
using HostArray = nb::ndarray<T, Shape, nb::c_contig, nb::device::cpu>;

template <class T, class Shape>
std::span<T> elements_of(const HostArray<T, Shape>& array) {
  if (array.size() && reinterpret_cast<uintptr_t>(array.data()) % alignof(T)) {
    throw Error(ErrorCode::kBadValue, "An array of ", sizeof(T),
                "-byte elements is not aligned. Pass a copy of it.");
  }
  return {array.data(), array.size()};
}

void find_changes(const HostArray<const uint8_t>& before, const HostArray<const uint8_t>& after,
                  const HostArray<uint8_t>& mask) {
  delta::find_changes(elements_of(before), elements_of(after), elements_of(mask));
}

int64_t encode_delta(const HostArray<const uint8_t>& mask,
                     const HostArray<const int64_t, nb::ndim<2>>& table,
                     const HostArray<const uint8_t>& packed, const HostArray<uint32_t>& entries) {
  if (table.shape(1) != 4) {
    throw Error(ErrorCode::kBadValue, "A span has ", table.shape(1),
                " fields, but needs 4: start, pitch, rows and width.");
  }
  // The spans are copied, so that they cannot change after they have been checked.
  std::vector<delta::Span> spans;
  spans.reserve(table.shape(0));
  for (auto rest = elements_of(table); !rest.empty(); rest = rest.subspan(4)) {
    spans.push_back({rest[0], rest[1], rest[2], rest[3]});
  }
  const auto count =
      delta::encode(elements_of(mask), spans, elements_of(packed), elements_of(entries));
  return count ? int64_t(*count) : -1;
}

bool apply_delta(const HostArray<const uint32_t>& entries, const HostArray<uint8_t>& chunk) {
  return delta::apply(elements_of(entries), elements_of(chunk));
}

}  // namespace

void bind_deltas(nb::module_& module) {
  auto exact = [](const char* name) { return nb::arg(name).noconvert(); };
  module.def("find_changes", find_changes, exact("old"), exact("new"), exact("mask"), Unlocked());
  module.def("find_changes_on_gpu", cuda::find_changes, nb::arg("device"), nb::arg("old"),
             nb::arg("new"), nb::arg("mask"), nb::arg("size"), Unlocked());
  module.def("encode_delta", encode_delta, exact("mask"), exact("spans"), exact("packed"),
             exact("out"), Unlocked());
  module.def("apply_delta", apply_delta, exact("entries"), exact("chunk"), Unlocked());
}

}  // namespace tx
