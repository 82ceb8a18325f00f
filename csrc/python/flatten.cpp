#include "python/flatten.h"

#include <algorithm>
#include <set>

#include "memory/shared_pool.h"
#include "protocol/indexer.h"
#include "python/arguments.h"
#include "python/array.h"
#include "transport/common/cuda/context.h"

namespace tx {
namespace {

constexpr size_t kLongestShortLeaf = 64 * KiB;

class Flattener {
 public:
  Flattener(Use use, size_t inline_bytes, Payload& payload, References& references)
      : use_(use == Use::kShare ? Use::kSend : use),
        shares_(use == Use::kShare),
        inlining_(inline_bytes),
        payload_(payload),
        references_(references) {
    payload.inline_bytes = inline_bytes;
    payload.writable = use == Use::kWritable;
  }

  void run(nb::handle value) && {
    visit(value, 0);
    if (!streams_.empty()) {
      nb::list streams;
      for (auto [library, device] : streams_) streams.append(nb::make_tuple(int(library), device));
      fence_behind(
          call_python("tensorxfer._values.gpu", "current_streams", nb::make_tuple(streams)), false);
    }
    payload_.fence = std::move(fence_);
  }

 private:
  bool is_written() const { return use_ == Use::kInto || use_ == Use::kWritable; }

  template <class... Parts>
  [[noreturn]] void refuse(ErrorCode code, uint32_t node, const Parts&... problem) const {
    throw Error(code,
                use_ == Use::kInto     ? "into"
                : use_ == Use::kSelect ? "select"
                                       : "value",
                manifest_.path_to(node), in_key_ ? " has a key that " : " ", problem...);
  }

  // Makes the payload's fence wait for the work queued on `streams`, which are pairs of a handle
  // and a device. A stream that is capturing a graph runs nothing, so it is skipped.
  void fence_behind(nb::handle streams, bool only_if_busy) {
    for (nb::handle one : streams) {
      const auto stream = reinterpret_cast<cuda::Handle>(nb::cast<uintptr_t>(one[0]));
      const cuda::ContextPtr context = cuda::Context::of(nb::cast<int>(one[1]));
      cuda::Context::Scope scope(*context);
      if (cuda::is_capturing(stream) || (only_if_busy && cuda::is_idle(stream))) continue;
      if (!fence_) fence_ = std::make_shared<cuda::EventFence>();
      fence_->add(context, stream);
    }
  }

  // Records which GPU has pinned the region, if any. Returns true if it is pinned and one of the
  // caller's streams may still be copying to or from it.
  bool note_pin(Region& region) {
    if (region.on_gpu() || region.view.size == 0) return false;
    if (!cuda_started_) cuda_started_ = cuda::started();
    const auto address = reinterpret_cast<uintptr_t>(region.view.data);
    if (!*cuda_started_ || !cuda::is_pinned(address)) return false;
    if (region.view.contiguous()) region.pinned_by = cuda::pinned_by(address, region.view.size);
    if (!std::exchange(has_pinned_memory_, true)) {
      fence_behind(call_python("tensorxfer._values.gpu", "started_streams", nb::tuple()), true);
    }
    return fence_ != nullptr;
  }

  // Calls a Python adapter. A TypeError or a ValueError is rethrown with the node's path.
  template <class... Arguments>
  nb::object call_adapter(uint32_t node, const char* module, const char* function,
                          Arguments... arguments) {
    try {
      return call_python(module, function, nb::make_tuple(arguments...));
    } catch (nb::python_error& error) {
      bool bad_type = error.matches(PyExc_TypeError);
      if (!bad_type && !error.matches(PyExc_ValueError)) throw;
      refuse(bad_type ? ErrorCode::kBadType : ErrorCode::kBadValue, node,
             nb::str(error.value()).c_str());
    }
  }

  void visit(nb::handle object, size_t depth) {
    const uint32_t node = manifest_.nodes.size();
    manifest_.nodes.push_back({Kind::kNone});
    if (depth > kMaxDepth) too_deep();
    ancestors_[depth] = object.ptr();
    if (!visit_builtin(object, node, depth) && !visit_common_array(object, node)) {
      visit_other(object, node, depth);
    }
    manifest_.nodes[node].end = manifest_.nodes.size();
    if (manifest_.encoded_size() > kMaxManifestSize) {
      throw Error(ErrorCode::kLimitExceeded, "The value's structure takes over ",
                  kMaxManifestSize / MiB,
                  " MiB to describe. Send it in parts, or turn long lists into arrays.");
    }
  }

  [[noreturn]] void too_deep() {
    std::sort(ancestors_.begin(), ancestors_.end());
    if (std::adjacent_find(ancestors_.begin(), ancestors_.end()) != ancestors_.end()) {
      refuse(ErrorCode::kBadType, 0, "contains itself.");
    }
    refuse(ErrorCode::kLimitExceeded, 0, "is nested more than ", kMaxDepth, " levels deep.");
  }

  void set(uint32_t node, Kind kind, uint64_t value) {
    manifest_.nodes[node].kind = kind;
    manifest_.nodes[node].value = value;
  }

  void add_child(uint32_t parent, nb::handle child, size_t depth) {
    ++manifest_.nodes[parent].value;
    visit(nb::borrow(child), depth + 1);  // an adapter may let another thread change the parent
  }

  // Adds a child that is compared as a whole, such as a dict key, and so may hold no tensors.
  void add_key(uint32_t parent, nb::handle key, size_t depth) {
    bool before = std::exchange(in_key_, true);
    add_child(parent, key, depth);
    in_key_ = before;
  }

  bool visit_builtin(nb::handle handle, uint32_t node, size_t depth) {
    PyObject* object = handle.ptr();
    if (PyUnicode_CheckExact(object)) {
      visit_str(handle, node);
    } else if (PyDict_CheckExact(object)) {
      set(node, Kind::kDict, 0);
      PyObject *key, *value;
      for (Py_ssize_t position = 0; PyDict_Next(object, &position, &key, &value);) {
        nb::object held = nb::borrow(value);
        add_key(node, key, depth);
        add_child(node, held, depth);
      }
    } else if (PyList_CheckExact(object) || PyTuple_CheckExact(object)) {
      set(node, PyList_CheckExact(object) ? Kind::kList : Kind::kTuple, 0);
      for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(object); ++i) {
        add_child(node, PySequence_Fast_GET_ITEM(object, i), depth);
      }
    } else if (PyLong_CheckExact(object)) {
      int overflow;
      set(node, Kind::kInt, PyLong_AsLongLongAndOverflow(object, &overflow));
      if (overflow) set_text(node, Kind::kBigInt, to_utf8(own(PyNumber_ToBase(object, 16))));
    } else if (PyFloat_CheckExact(object)) {
      set(node, Kind::kFloat, std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(object)));
    } else if (PyBool_Check(object)) {
      set(node, Kind::kBool, object == Py_True);
    } else if (PyBytes_CheckExact(object)) {
      set_leaf(node, Kind::kBytes, bytes_in(handle), handle);
    } else {
      return handle.is_none();
    }
    return true;
  }

  void visit_str(nb::handle text, uint32_t node) {
    if (PyUnicode_IS_ASCII(text.ptr())) return set_leaf(node, Kind::kStr, to_utf8(text), text);
    nb::object encoded = own(PyUnicode_AsEncodedString(text.ptr(), "utf-8", "surrogatepass"));
    set_leaf(node, Kind::kStr, bytes_in(encoded), encoded);
  }

  void set_text(uint32_t node, Kind kind, std::string_view text) {
    set(node, kind, std::bit_cast<uint64_t>(manifest_.add_text(text)));
  }

  void set_leaf(uint32_t node, Kind kind, std::string_view bytes, nb::handle owner) {
    if (in_key_ || bytes.size() <= kLongestShortLeaf) return set_text(node, kind, bytes);
    // In `into` any plain leaf matches any other, and this immutable one must not become a target.
    if (use_ == Use::kInto) return;
    Array array{
        Library::kNumpy, bytes.data(), "uint8", 1, 1, {{{int64_t(bytes.size()), 1}}}, 0, false, {}};
    set(node, kind == Kind::kStr ? Kind::kLongStr : Kind::kLongBytes,
        add_tensor(array, Region({bytes.data(), bytes.size()})));
    references_.objects.push_back(nb::borrow(owner));
  }

  bool visit_common_array(nb::handle object, uint32_t node) {
    if (in_key_) return false;
    Array array;
    bool is_torch = torch::inspect(object, array);
    if (!is_torch && !numpy::inspect(object, array)) return false;
    if (add_array(object, node, array)) {
      references_.objects.push_back(is_torch ? torch::hold(object) : numpy::hold(object));
    }
    return true;
  }

  void visit_other(nb::handle object, uint32_t node, size_t depth) {
    if (numpy::is_scalar(object)) {
      set(node, Kind::kScalar, 0);
      for (nb::handle part :
           call_adapter(node, "tensorxfer._values.arrays.numpy", "split_scalar", object)) {
        add_key(node, part, depth);
      }
      return;
    }
    if (!in_key_ && is_part(object)) return visit_part(object, node, depth);
    nb::object parts = call_adapter(node, "tensorxfer._values.codecs", "split", object,
                                    use_ == Use::kInto && !in_key_,
                                    use_ == Use::kWritable && !in_key_, attributes_of_);
    if (PyTuple_CheckExact(parts.ptr())) return visit_custom(object, node, depth, parts);
    if (in_key_) {
      refuse(ErrorCode::kBadType, node, "is a ", Py_TYPE(object.ptr())->tp_name,
             ". A key holds no tensors, so use a name or a number for it.");
    }
    visit_exported(object, node, parts);
  }

  // Visits the result of tx.at(). add_array() then applies its indices to its tensor.
  void visit_part(nb::handle part, uint32_t node, size_t depth) {
    const nb::object tensor = part.attr("tensor");
    references_.objects.push_back(nb::borrow(part));
    part_ = part;
    if (!visit_common_array(tensor, node)) visit_other(tensor, node, depth);
  }

  // Returns the view that the indices of `part` pick, and gives `array` its shape.
  View apply_indices(nb::handle part, uint32_t node, View view, Array& array) {
    if (!indexer_) indexer_.emplace(is_written());
    Indexer::Result result{std::move(view), {}};
    for (size_t i = 0; i < array.rank; ++i) result.shape.push_back(array.axes[i].extent);
    try {
      result = apply_packed(*indexer_, std::move(result), array.itemsize, part.attr("_indices"));
    } catch (const Error& error) {
      refuse(ErrorCode::kBadValue, node, error.what(), ".");
    }
    array.rank = result.shape.size();
    for (size_t i = 0; i < array.rank; ++i) array.axes[i].extent = result.shape[i];
    return std::move(result.view);
  }

  // `parts` are as tensorxfer._values.codecs.split() describes them.
  void visit_custom(nb::handle object, uint32_t node, size_t depth, nb::handle parts) {
    auto part = [&](size_t position) {
      return nb::handle(PyTuple_GET_ITEM(parts.ptr(), position));
    };
    if (part_) refuse(ErrorCode::kBadType, node, "is a part of a value that is no dense tensor.");
    set(node, Kind::kCustom, 0);
    add_key(node, part(0), depth);
    if (nb::len(parts) == 2) return add_child(node, part(1), depth);

    add_key(node, part(1), depth);
    const nb::handle outer = std::exchange(attributes_of_, object);
    add_child(node, part(2), depth);
    attributes_of_ = outer;
    add_child(node, part(3), depth);
    if (part(4).is(Py_True)) {
      manifest_.nodes[node].is_target = true;
      references_.containers.emplace(node, nb::borrow(object));
    }
  }

  void visit_exported(nb::handle object, uint32_t node, nb::handle exported) {
    nb::object memory = exported.attr("memory");
    Array array;
    const bool on_gpu = nb::isinstance<nb::tuple>(memory);
    on_gpu ? inspect_gpu_memory(memory, array) : numpy::inspect_layout(memory, array);
    array.library = Library(nb::cast<uint8_t>(exported.attr("library"), true));
    array.dtype = to_utf8(exported.attr("dtype"));
    array.signs = nb::cast<uint32_t>(exported.attr("signs"));
    array.storage = array.library == Library::kTorch ? torch::storage_of(object) : StorageFields{};
    references_.objects.push_back(nb::borrow(exported));
    if (add_array(object, node, array) && !on_gpu) {
      references_.objects.push_back(numpy::hold(memory));
    }
  }

  // `memory` is a tensorxfer._values.arrays.GpuMemory.
  static void inspect_gpu_memory(nb::handle memory, Array& array) {
    const nb::object shape = memory.attr("shape"), strides = memory.attr("strides");
    array.data = reinterpret_cast<void*>(nb::cast<uintptr_t>(memory.attr("address")));
    array.device = nb::cast<int>(memory.attr("device"));
    array.itemsize = nb::cast<size_t>(memory.attr("itemsize"));
    array.rank = nb::len(shape);
    array.writable = true;
    for (size_t i = 0; i < array.rank; ++i) {
      array.axes.at(i) = {nb::cast<int64_t>(shape[i]), nb::cast<int64_t>(strides[i])};
    }
  }

  // Returns true if the array's memory is used after flatten(), and so has to be held in place.
  bool add_array(nb::handle object, uint32_t node, Array& array) {
    Region region(View(array.data, array.itemsize, {array.axes.data(), array.rank}));
    const nb::handle part = std::exchange(part_, nb::handle());
    // The indexer refuses repeats, so only a part of an expanded tensor can overlap itself.
    bool overlaps = is_written() && region.view.overlaps_itself();
    if (part) {
      region.view = apply_indices(part, node, std::move(region.view), array);
      overlaps = overlaps && region.view.overlaps_itself();
    }
    region.device = array.device;
    region.share = shares_ && !part && region.view.size > 0 && shared::locate(region.view);
    if (array.storage.data && region.view.size > 0 && !region.track(array.storage)) {
      refuse(
          ErrorCode::kBadType, node,
          "is a tensor whose storage has been freed or shrunk. Pass it while it has its memory.");
    }
    if (is_written()) check_writable(node, array, overlaps);
    if (use_ == Use::kInto) {
      const View& view = region.view;
      references_.targets.push_back({node, nb::borrow(part ? part : object), nb::borrow(object),
                                     array.storage.data,
                                     view.size ? view.data + view.run_at(0, 1).offset : nullptr});
    } else {
      references_.objects.push_back(nb::borrow(object));
    }
    if (use_ == Use::kWritable && array.storage.data) {
      // Nothing else can reach this alias, so it keeps the counter that it shares with the tensor.
      const nb::object& alias = references_.objects.emplace_back(call_python(object, "detach", {}));
      region.version_counter = torch::version_counter_of(alias);
    }
    const size_t next = manifest_.tensors.size(), tensor = add_tensor(array, std::move(region));
    if (array.device != kHost && manifest_.tensors[tensor].size > 0) {
      streams_.emplace(array.library, array.device);
      if ((use_ == Use::kPublish || use_ == Use::kWritable) && tensor == next && !part)
        references_.on_gpu.emplace_back(next, nb::borrow(object));
    }
    set(node, Kind::kTensor, tensor);
    manifest_.nodes[node].library = array.library;
    return use_ != Use::kSend || payload_.locations[tensor] != kLocationInline;
  }

  void check_writable(uint32_t node, const Array& array, bool overlaps) const {
    if (!array.writable) refuse(ErrorCode::kBadValue, node, "is read-only. Pass a writable copy.");
    if (overlaps) {
      refuse(ErrorCode::kBadValue, node,
             "is expanded: several of its elements share memory. Pass a contiguous copy.");
    }
  }

  size_t add_tensor(const Array& array, Region region) {
    const size_t size = region.view.size, index = manifest_.tensors.size();
    if (std::optional<size_t> same = find_same_view(array, region)) return *same;

    const bool fenced = note_pin(region);
    if (manifest_.view(last_dtype_) != array.dtype) last_dtype_ = manifest_.add_text(array.dtype);
    manifest_.tensors.push_back({size, last_dtype_, uint32_t(array.itemsize),
                                 uint32_t(manifest_.extents.size()), uint32_t(array.rank),
                                 uint8_t(array.signs), int8_t(region.pinned_by),
                                 int16_t(array.device)});
    for (size_t i = 0; i < array.rank; ++i) manifest_.extents.push_back(array.axes[i].extent);
    payload_.locations.push_back(region.share && !fenced ? kLocationOffered
                                                         : inlining_.location_for(region, fenced));
    const bool inlined = payload_.locations.back() == kLocationInline;
    if (array.ndarray && (!inlined || use_ == Use::kInto)) {
      region.array_allocation = numpy::allocation_of(array.ndarray);
    }
    // Hook the storage's deleter now. If another thread were the first to hook it, that could race
    // with a resize by the caller.
    if (region.movable() && (!inlined || use_ != Use::kSend)) array.storage.hook();
    if (use_ == Use::kInto && !inlined) region.hold();
    payload_.regions.push_back(std::move(region));
    return index;
  }

  // Returns the index of an earlier tensor that is the same view of the same memory, if any.
  std::optional<size_t> find_same_view(const Array& array, const Region& region) {
    const View& view = region.view;
    if (view.size == 0) return std::nullopt;
    auto is_same_view = [&](size_t index) {
      const TensorSpec& other = manifest_.tensors[index];
      return payload_.regions[index].view == view &&
             payload_.regions[index].share == region.share && other.signs == array.signs &&
             manifest_.view(other.dtype) == array.dtype &&
             std::ranges::equal(manifest_.shape(other), std::span(array.axes.data(), array.rank),
                                {}, {}, &Axis::extent);
    };
    const size_t count = manifest_.tensors.size();
    if (count == 0) return std::nullopt;
    if (count >= by_memory_.size() / 2) {
      by_memory_.assign(std::max<size_t>(256, std::bit_ceil(count * 4)), 0);
      indexed_ = 0;
    }
    for (; indexed_ < count; ++indexed_) {
      const View& earlier = payload_.regions[indexed_].view;
      if (earlier.size > 0) *probe(earlier, [](size_t) { return false; }) = indexed_ + 1;
    }
    uint32_t found = *probe(view, is_same_view);
    return found ? std::optional<size_t>(found - 1) : std::nullopt;
  }

  // Returns the entry of `by_memory_` for the first tensor that `matches`, or else the free entry
  // for this view.
  template <class Predicate>
  uint32_t* probe(const View& view, Predicate matches) {
    // The size is part of the key, or the many prefixes of one array would all collide.
    // So is the first index, or all the parts that tx.at() takes of one tensor would.
    const uint64_t key = reinterpret_cast<uintptr_t>(view.data) + view.run_at(0, 1).offset +
                         std::rotl<uint64_t>(view.size, 24);
    for (size_t slot = key * 0x9e3779b97f4a7c15 >> 32;; ++slot) {
      uint32_t& entry = by_memory_[slot & (by_memory_.size() - 1)];
      if (entry == 0 || matches(entry - 1)) return &entry;
    }
  }

  const Use use_;
  const bool shares_;
  Inlining inlining_;
  Payload& payload_;
  References& references_;
  Manifest& manifest_ = payload_.manifest;

  bool in_key_ = false;
  nb::handle part_;  // the result of tx.at() whose tensor is being visited
  std::optional<Indexer> indexer_;
  nb::handle attributes_of_ = Py_None;  // the container whose attributes are being visited
  std::array<PyObject*, kMaxDepth + 1> ancestors_;
  Text last_dtype_{};
  std::set<std::pair<Library, int>> streams_;  // the libraries and GPUs whose streams to wait for
  std::shared_ptr<cuda::EventFence> fence_;
  std::optional<bool> cuda_started_;
  bool has_pinned_memory_ = false;
  std::vector<uint32_t> by_memory_;  // open addressing; a tensor's index plus one, or 0
  size_t indexed_ = 0;
};

}  // namespace

void flatten(nb::handle value, Use use, size_t inline_bytes, Payload& payload,
             References& references) {
  Flattener(use, inline_bytes, payload, references).run(value);
}

}  // namespace tx
