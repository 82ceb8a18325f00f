// A value as flattening gives it, built with no Python, and the memory of its tensors.
#pragma once

#include "protocol/payload.h"
#include "protocol/wire.h"

namespace tx::test {

class Value {
 public:
  enum class Layout { kContiguous, kGapped, kTransposed, kReversed };

  struct Form {
    std::vector<int64_t> shape;
    uint32_t itemsize = 1;
    Layout layout = Layout::kContiguous;
    bool inlined = false;
    uint8_t signs = 0;
    int device = kHost;
    size_t spare = 0;  // bytes of its allocation, behind the tensor
  };

  // Each is an allocation of its own, so that AddressSanitizer guards both of its ends.
  struct Memory {
    std::unique_ptr<std::byte[]> bytes;
    size_t size;
  };

  uint32_t add(Kind kind, uint64_t value = 0) {
    std::vector<Node>& nodes = payload.manifest.nodes;
    nodes.push_back({.kind = kind, .end = uint32_t(nodes.size() + 1), .value = value});
    return nodes.size() - 1;
  }

  void add_text(Kind kind, std::string_view text) {
    add(kind, std::bit_cast<uint64_t>(payload.manifest.add_text(text)));
  }

  // Makes all that was added after a branch its descendants.
  void close(uint32_t branch) {
    std::vector<Node>& nodes = payload.manifest.nodes;
    nodes[branch].end = nodes.size();
    for (uint32_t child = branch + 1; child < nodes.size(); child = nodes[child].end) {
      ++nodes[branch].value;
    }
  }

  void add_tensor(const Form& form) {
    Manifest& manifest = payload.manifest;
    const View view = allocate(form);
    add(Kind::kTensor, manifest.tensors.size());
    manifest.tensors.push_back({.size = view.size,
                                .dtype = manifest.add_text("any"),
                                .itemsize = form.itemsize,
                                .first_extent = uint32_t(manifest.extents.size()),
                                .rank = uint32_t(form.shape.size()),
                                .signs = form.signs,
                                .device = decltype(TensorSpec::device)(form.device)});
    manifest.extents.insert(manifest.extents.end(), form.shape.begin(), form.shape.end());
    payload.regions.emplace_back(view).device = form.device;
    payload.locations.push_back(form.inlined || view.size == 0 ? kLocationInline
                                                               : kLocationOffered);
  }

  Payload payload;
  std::vector<Memory> memory;  // for each tensor

 private:
  View allocate(const Form& form) {
    const size_t rank = form.shape.size();
    std::vector<Axis> axes(rank);
    int64_t size = form.itemsize, first = 0;
    for (size_t i = 0; i < rank; ++i) {
      const size_t axis = form.layout == Layout::kTransposed ? i : rank - 1 - i;
      if (form.layout == Layout::kGapped && axis == 0) size *= 2;
      axes[axis] = {form.shape[axis], size};
      size *= form.shape[axis];
    }
    if (form.layout == Layout::kReversed && rank > 0 && size > 0) {
      first = size - axes[0].stride;
      axes[0].stride *= -1;
    }
    memory.push_back(
        {std::make_unique_for_overwrite<std::byte[]>(size + form.spare), size_t(size)});
    std::memset(memory.back().bytes.get(), 0, size);
    return View(memory.back().bytes.get() + first, form.itemsize, axes);
  }
};

}  // namespace tx::test
