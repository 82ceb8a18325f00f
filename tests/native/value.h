// Builds a Payload without Python, as csrc/python/flatten.cpp would, and owns its tensors' memory.
// Not thread-safe.
#pragma once

#include "protocol/payload.h"
#include "protocol/wire.h"

namespace tx::test {

class Value {
 public:
  enum class Layout { kContiguous, kGapped, kTransposed, kReversed, kIndexed };
  // With kIndexed, the first axis has four steps, which are gapped and in this order.
  static constexpr int64_t kIndices[] = {2, 3, 0, 1};

  struct TensorOptions {
    std::vector<int64_t> shape;
    uint32_t itemsize = 1;
    Layout layout = Layout::kContiguous;
    bool inlined = false;
    uint8_t signs = 0;  // Sign bits: see memory/local_copy.h
    int device = kHost;
    size_t spare = 0;  // extra bytes to allocate after the tensor
  };

  // Each tensor has its own allocation, so that AddressSanitizer guards both of the tensor's ends.
  struct Memory {
    std::unique_ptr<std::byte[]> bytes;
    size_t size;
  };

  // Appends a node to the manifest, and returns its index.
  uint32_t add(Kind kind, uint64_t value = 0) {
    std::vector<Node>& nodes = payload.manifest.nodes;
    nodes.push_back({.kind = kind, .end = uint32_t(nodes.size() + 1), .value = value});
    return nodes.size() - 1;
  }

  void add_text(Kind kind, std::string_view text) {
    add(kind, std::bit_cast<uint64_t>(payload.manifest.add_text(text)));
  }

  // Ends a container: every node that was added after the node `branch` becomes its descendant.
  void close(uint32_t branch) {
    std::vector<Node>& nodes = payload.manifest.nodes;
    nodes[branch].end = nodes.size();
    for (uint32_t child = branch + 1; child < nodes.size(); child = nodes[child].end) {
      ++nodes[branch].value;
    }
  }

  void add_tensor(const TensorOptions& options) {
    Manifest& manifest = payload.manifest;
    const View view = allocate(options);
    add(Kind::kTensor, manifest.tensors.size());
    manifest.tensors.push_back({.size = view.size,
                                .dtype = manifest.add_text("any"),
                                .itemsize = options.itemsize,
                                .first_extent = uint32_t(manifest.extents.size()),
                                .rank = uint32_t(options.shape.size()),
                                .signs = options.signs,
                                .device = decltype(TensorSpec::device)(options.device)});
    manifest.extents.insert(manifest.extents.end(), options.shape.begin(), options.shape.end());
    payload.regions.emplace_back(view).device = options.device;
    payload.locations.push_back(options.inlined || view.size == 0 ? kLocationInline
                                                                  : kLocationOffered);
  }

  Payload payload;
  std::vector<Memory> memory;  // for each tensor

 private:
  View allocate(const TensorOptions& options) {
    const size_t rank = options.shape.size();
    std::vector<Axis> axes(rank);
    int64_t size = options.itemsize, first = 0;
    for (size_t i = 0; i < rank; ++i) {
      const size_t axis = options.layout == Layout::kTransposed ? i : rank - 1 - i;
      const bool is_gapped =
          options.layout == Layout::kGapped || options.layout == Layout::kIndexed;
      if (is_gapped && axis == 0) size *= 2;
      axes[axis] = {options.shape[axis], size};
      size *= options.shape[axis];
    }
    if (options.layout == Layout::kReversed && rank > 0 && size > 0) {
      first = size - axes[0].stride;
      axes[0].stride *= -1;
    }
    if (options.layout == Layout::kIndexed) axes[0].indices = kIndices;
    memory.push_back(
        {std::make_unique_for_overwrite<std::byte[]>(size + options.spare), size_t(size)});
    std::memset(memory.back().bytes.get(), 0, size);
    return View(memory.back().bytes.get() + first, options.itemsize, axes);
  }
};

}  // namespace tx::test
