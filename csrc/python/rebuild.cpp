#include "python/rebuild.h"

#include <algorithm>

#include "protocol/indexer.h"
#include "python/array.h"

namespace tx {
namespace {

// Pauses Python's garbage collector. Nothing that is being built is garbage, but every few hundred
// new objects would start a collection.
class GcPaused {
 public:
  GcPaused() : was_enabled_(PyGC_Disable()) {}
  GcPaused(const GcPaused&) = delete;
  ~GcPaused() {
    if (was_enabled_) PyGC_Enable();
  }

 private:
  const bool was_enabled_;
};

class Rebuilder {
 public:
  Rebuilder(const Manifest& manifest, const IncomingMessage* message, const References& references,
            std::vector<Pair> containers = {})
      : manifest_(manifest),
        message_(message),
        references_(references),
        containers_(std::move(containers)) {}

  nb::object build(uint32_t index) {
    if (next_container_ == containers_.size() ||
        containers_[next_container_].message_node != index) {
      return build_new(index);
    }
    const nb::object target = references_.containers.at(containers_[next_container_++].into_node);
    if (!written_) written_ = nb::set();
    return call_python(kCodecs, "fill", nb::make_tuple(target, build(index), written_));
  }

 private:
  static constexpr const char* kCodecs = "tensorxfer._values.codecs";

  nb::object build_new(uint32_t index) {
    const Node& node = manifest_.nodes[index];
    switch (node.kind) {
      case Kind::kNone:
        return nb::none();
      case Kind::kBool:
        return nb::bool_(node.value != 0);
      case Kind::kInt:
        return own(PyLong_FromLongLong(node.value));
      case Kind::kFloat:
        return own(PyFloat_FromDouble(std::bit_cast<double>(node.value)));
      case Kind::kBigInt:
        return own(PyLong_FromString(std::string(manifest_.text_of(node)).c_str(), nullptr, 16));
      case Kind::kStr:
      case Kind::kLongStr:
        return to_str(contents(node), "surrogatepass");
      case Kind::kTensorInfo:
        return call_python("tensorxfer.selection", "info_from",
                           nb::make_tuple(to_str(contents(node))));
      case Kind::kBytes:
      case Kind::kLongBytes:
        return own(PyBytes_FromStringAndSize(contents(node).data(), contents(node).size()));
      case Kind::kTensor:
        return tensor(index);
      case Kind::kList:
        return children(index);
      case Kind::kTuple:
        return nb::tuple(children(index));
      case Kind::kDict:
        return dict(index);
      case Kind::kScalar:
        return call_python("tensorxfer._values.arrays.numpy", "join_scalar",
                           nb::tuple(children(index)));
      default:
        return call_python(kCodecs, "join", nb::tuple(children(index)));
    }
  }

  const pool::Block& block(const Node& node) const { return message_->blocks[node.value]; }

  std::string_view contents(const Node& node) const {
    if (node.has_text()) return manifest_.text_of(node);
    return {reinterpret_cast<const char*>(block(node).get()), manifest_.tensors[node.value].size};
  }

  nb::list children(uint32_t parent) {
    nb::list list;
    for (uint32_t child = parent + 1; child < manifest_.nodes[parent].end;
         child = manifest_.nodes[child].end) {
      list.append(build(child));
    }
    return list;
  }

  nb::object dict(uint32_t parent) {
    nb::dict dict;
    for (uint32_t key = parent + 1; key < manifest_.nodes[parent].end;) {
      uint32_t value = manifest_.nodes[key].end;
      nb::object built_key = build(key);
      dict[built_key] = build(value);
      key = manifest_.nodes[value].end;
    }
    return dict;
  }

  nb::object tensor(uint32_t index) {
    if (!message_) return references_.targets[next_pair_++].given;
    const std::vector<Pair>& pairs = message_->binding.pairs();
    if (next_pair_ < pairs.size() && pairs[next_pair_].message_node == index) {
      return std::ranges::lower_bound(references_.targets, pairs[next_pair_++].into_node, {},
                                      &References::Target::node)
          ->given;
    }
    const Node& node = manifest_.nodes[index];
    if (std::optional<size_t> output = message_->binding.output_of(node)) {
      return (*static_cast<const nb::object*>(message_->binding.outputs->tensors.get()))[*output];
    }
    const Library library = node.library == Library::kCupy ? Library::kNumpy : node.library;
    const TensorSpec& spec = manifest_.tensors[node.value];
    const std::span<const int64_t> shape = manifest_.shape(spec);
    std::vector<int64_t> strides;
    if (const View* view = message_->shared_view(node.value); view && !view->contiguous()) {
      for (const Axis& axis : Layout::of(*view, spec.itemsize, shape).axes)
        strides.push_back(axis.stride);
    }
    return wrap(block(node), library, manifest_.view(spec.dtype), spec.itemsize, shape, strides);
  }

  const Manifest& manifest_;
  const IncomingMessage* message_;
  const References& references_;
  const std::vector<Pair> containers_;
  nb::object written_;  // a set that the calls of fill() share
  size_t next_pair_ = 0, next_container_ = 0;
};

}  // namespace

nb::object wrap(const pool::Block& block, Library library, std::string_view name, size_t itemsize,
                std::span<const int64_t> shape, std::span<const int64_t> strides) {
  const Dtype* dtype = find_dtype(
      [&](const Dtype& known) { return known.itemsize == itemsize && known.name == name; });
  if (dtype && library == Library::kNumpy && dtype->numpy_kind) {
    return numpy::wrap(block, *dtype, shape, strides.data());
  }
  if (dtype && library == Library::kTorch) {
    if (nb::object wrapped = torch::wrap(block, *dtype, shape, strides.data())) return wrapped;
  }

  // An adapter gets the bytes: flat, or else with one more axis for those of each element.
  nb::list extents;
  std::vector<int64_t> byte_shape{int64_t(itemsize)}, byte_strides{1};
  for (size_t i = 0; i < shape.size(); ++i) {
    extents.append(shape[i]);
    if (strides.empty()) {
      byte_shape[0] *= shape[i];
    } else {
      byte_shape.insert(byte_shape.end() - 1, shape[i]);
      byte_strides.insert(byte_strides.end() - 1, strides[i]);
    }
  }
  const Dtype& byte = *find_dtype([](const Dtype& known) { return known.name == "uint8"; });
  const nb::object bytes = numpy::wrap(block, byte, byte_shape, byte_strides.data());
  return call_python("tensorxfer._values.arrays", "adopt",
                     nb::make_tuple(int(library), bytes, to_str(name), extents));
}

nb::object rebuild(const IncomingMessage& message, const Manifest& into,
                   const References& references) {
  GcPaused paused;
  std::vector<Pair> containers;
  if (!references.containers.empty()) containers = pair_up_containers(message.manifest, into);
  return Rebuilder(message.manifest, &message, references, std::move(containers)).build(0);
}

nb::object rebuild(const Manifest& into, const References& references) {
  return Rebuilder(into, nullptr, references).build(0);
}

}  // namespace tx
