#include "protocol/selection.h"

#include <algorithm>
#include <map>
#include <unordered_map>

#include "protocol/pairing.h"
#include "protocol/wire.h"

namespace tx {
namespace {

using Index = std::vector<Subscript>;

// Returns a slice's first position and its count, as Python's slice.indices() and range() do.
std::pair<int64_t, int64_t> span_of(const Subscript& slice, int64_t extent) {
  require(slice.step != 0 && slice.step != INT64_MIN, "a step is out of range");
  const int64_t lowest = slice.step < 0 ? -1 : 0;
  auto clamp = [&](int64_t end) {
    return std::clamp(end < 0 ? end + extent : end, lowest, extent + lowest);
  };
  const int64_t start = clamp(slice.start), stop = clamp(slice.stop);
  const int64_t length = slice.step < 0 ? start - stop : stop - start;
  return {start, length > 0 ? (length - 1) / std::abs(slice.step) + 1 : 0};
}

// Builds a payload out of parts of another.
class Excerpt {
 public:
  explicit Excerpt(const Payload& whole) : whole_(whole) {
    part_.keep_alive = whole.keep_alive;
    part_.fence = whole.fence;
  }

  Payload describe() && {
    copy(0, true);
    return std::move(part_);
  }

  Payload select(Manifest selection) && {
    selection_ = std::move(selection);
    select(0, 0);
    return std::move(part_);
  }

 private:
  template <class... Parts>
  [[noreturn]] void mismatch(uint32_t wanted, const Parts&... problem) const {
    throw Error(ErrorCode::kMismatch, "select", selection_.path_to(wanted), problem..., ".");
  }

  uint32_t add(Node node) {
    node.end = out_.nodes.size() + 1;
    out_.nodes.push_back(node);
    return node.end - 1;
  }

  void add_text(Kind kind, std::string_view text) {
    add({.kind = kind, .value = std::bit_cast<uint64_t>(out_.add_text(text))});
  }

  void close(uint32_t branch) { out_.nodes[branch].end = out_.nodes.size(); }

  // Copies a node and its descendants. With `outline`, each tensor is replaced by its description.
  void copy(uint32_t index, bool outline) {
    const Node& node = in_.nodes[outline ? index = in_.unwrap(index) : index];
    outline &= node.kind != Kind::kCustom;
    if (node.kind == Kind::kTensor && outline) return add_text(Kind::kTensorInfo, outline_of(node));
    if (node.has_text()) return add_text(node.kind, in_.text_of(node));
    if (node.has_tensor()) return add_tensor(node, "", 0);
    const uint32_t copied = add(node);
    bool is_key = node.kind == Kind::kDict;
    for (uint32_t child = index + 1; child < node.end; child = in_.nodes[child].end) {
      copy(child, outline && !is_key);
      is_key = node.kind == Kind::kDict && !is_key;
    }
    close(copied);
  }

  // Describes a tensor as its device, its extents and its dtype, separated by spaces.
  std::string outline_of(const Node& node) const {
    const TensorSpec& spec = in_.tensors[node.value];
    std::string text = std::to_string(spec.device) + " ";
    for (int64_t extent : in_.shape(spec)) text += std::to_string(extent) + ",";
    return text.append(" ").append(in_.view(spec.dtype));
  }

  void select(uint32_t wanted, uint32_t index) {
    const Node &request = selection_.nodes[wanted], &node = in_.nodes[in_.unwrap(index)];
    const bool sequence = node.kind == Kind::kList || node.kind == Kind::kTuple;
    if (request.kind == Kind::kBytes) {
      const std::string_view subscripts = selection_.text_of(request);
      if (subscripts.empty()) return copy(index, false);
      if (node.kind == Kind::kTensor) return add_tensor(node, subscripts, wanted);
      mismatch(wanted, " is a slice, but the value has ", in_.describe(index),
               " there. Give ... for all of it, or a dict of the entries to take");
    }
    if (request.kind == Kind::kDict && (sequence || node.kind == Kind::kDict)) {
      return select_entries(wanted, in_.unwrap(index));
    }
    if (request.kind != Kind::kList || !sequence || request.value != node.value) {
      mismatch(wanted, " is ", selection_.describe(wanted), ", but the value has ",
               in_.describe(index));
    }
    const uint32_t copied = add(node);
    for (index = in_.unwrap(index) + 1, ++wanted; index < node.end;) {
      select(wanted, index);
      wanted = selection_.nodes[wanted].end;
      index = in_.nodes[index].end;
    }
    close(copied);
  }

  // Selects entries of a dict, or of a list or tuple, whose keys are then its positions.
  void select_entries(uint32_t wanted, uint32_t index) {
    const Node &request = selection_.nodes[wanted], &node = in_.nodes[index];
    std::unordered_map<std::string, uint32_t> entries;
    for (uint32_t child = index + 1; child < node.end; child = in_.nodes[child].end) {
      if (node.kind == Kind::kDict) {
        entries.emplace(canonical_key(in_, child), in_.nodes[child].end);
        child = in_.nodes[child].end;
      } else {
        entries.emplace(canonical_key(int64_t(entries.size())), child);
      }
    }
    const uint32_t copied = add({.kind = Kind::kDict, .value = request.value});
    for (uint32_t key = wanted + 1; key < request.end;) {
      const uint32_t inner = selection_.nodes[key].end;
      auto entry = entries.extract(canonical_key(selection_, key));
      if (!entry)
        mismatch(inner, " is not in the value, which has ", in_.describe(index), " there");
      copy_key(key);
      select(inner, entry.mapped());
      key = selection_.nodes[inner].end;
    }
    close(copied);
  }

  void copy_key(uint32_t key) {
    const Node& node = selection_.nodes[key];
    require(!node.has_tensor(), "a key holds a tensor");
    if (node.has_text()) return add_text(node.kind, selection_.text_of(node));
    const uint32_t copied = add(node);
    for (++key; key < node.end; key = selection_.nodes[key].end) copy_key(key);
    close(copied);
  }

  // Nodes that share a tensor in the value, and have the same subscripts, share one in the result.
  void add_tensor(Node node, std::string_view subscripts, uint32_t wanted) {
    auto [known, is_new] = tensors_.try_emplace({node.value, subscripts}, out_.tensors.size());
    if (is_new) {
      TensorSpec spec = in_.tensors[node.value];
      Region region = whole_.regions[node.value];
      std::vector<Axis> axes = axes_of(spec, region.view);
      const std::byte* first = region.view.data + slice(axes, subscripts, wanted);
      region.view = View(first, spec.itemsize, axes);

      spec.size = region.view.size;
      if (!region.view.contiguous()) spec.pinned_by = kHost;
      spec.dtype = out_.add_text(in_.view(spec.dtype));
      spec.first_extent = out_.extents.size();
      spec.rank = axes.size();
      for (const Axis& axis : axes) out_.extents.push_back(axis.extent);
      out_.tensors.push_back(spec);
      part_.locations.push_back(spec.size ? whole_.locations[node.value] : kLocationInline);
      part_.regions.push_back(std::move(region));
    }
    node.value = known->second;
    add(node);
  }

  // Recovers a stride for each axis of the tensor's shape, since a View has merged adjacent axes.
  // Each stride is the offset of the second element along that axis.
  std::vector<Axis> axes_of(const TensorSpec& spec, const View& view) const {
    const std::span<const int64_t> shape = in_.shape(spec);
    std::vector<Axis> axes(shape.size());
    uint64_t step = spec.itemsize;
    for (size_t i = shape.size(); i-- > 0; step *= shape[i]) {
      axes[i] = {shape[i],
                 step < view.size ? offset_of(view.axes.data(), view.axes.size(), step) : 0};
    }
    return axes;
  }

  // Indexes the axes as NumPy does, and returns the offset of the first element.
  int64_t slice(std::vector<Axis>& axes, std::string_view subscripts, uint32_t wanted) const {
    Index index;
    for (Reader in(subscripts); !in.rest().empty();) index.push_back(in.get<Subscript>());
    const size_t used = std::ranges::count_if(
        index, [](const Subscript& one) { return one.kind >= Subscript::Kind::kInteger; });
    if (used > axes.size()) {
      mismatch(wanted, " indexes ", used, " axes, but the tensor has ", axes.size());
    }
    std::vector<Axis> result;
    size_t axis = 0, skipped = axes.size() - used;
    int64_t offset = 0;
    for (const Subscript& one : index) {
      if (one.kind == Subscript::Kind::kNewAxis) {
        result.push_back({1, 0});
      } else if (one.kind < Subscript::Kind::kInteger) {
        for (; skipped > 0; --skipped) result.push_back(axes[axis++]);
      } else if (auto [extent, stride] = axes[axis++]; one.kind == Subscript::Kind::kInteger) {
        if (one.start < -extent || one.start >= extent) {
          mismatch(wanted, " has the index ", one.start, ", but axis ", axis - 1, " has ", extent);
        }
        offset += (one.start < 0 ? one.start + extent : one.start) * stride;
      } else {
        const auto [start, count] = span_of(one, extent);
        offset += count > 0 ? start * stride : 0;
        result.push_back({count, count > 1 ? one.step * stride : 0});
      }
    }
    result.insert(result.end(), axes.begin() + axis, axes.end());
    if (result.size() > kMaxRank) mismatch(wanted, " gives over ", kMaxRank, " axes");
    axes = std::move(result);
    return offset;
  }

  const Payload& whole_;
  const Manifest& in_ = whole_.manifest;
  Payload part_;
  Manifest& out_ = part_.manifest;
  Manifest selection_;
  std::map<std::pair<size_t, std::string_view>, size_t> tensors_;
};

}  // namespace

Payload apply_request(const Payload& publication, std::string_view request) {
  Reader in(request);
  if (in.get<char>() == kDescribe) return Excerpt(publication).describe();
  return Excerpt(publication).select(Manifest::decode(in));
}

}  // namespace tx
