#include "protocol/selection.h"

#include <algorithm>
#include <map>
#include <unordered_map>
#include <unordered_set>

#include "protocol/pairing.h"
#include "protocol/wire.h"

namespace tx {
namespace {

// Finds the entries of a dict by key, or those of a list or tuple by position.
class Entries {
 public:
  Entries(const Manifest& manifest, uint32_t index)
      : node_(manifest.nodes[index]), first_(index + 1) {
    const std::vector<Node>& nodes = manifest.nodes;
    if (node_.kind == Kind::kDict) {
      for (uint32_t key = first_; key < node_.end; key = nodes[nodes[key].end].end) {
        by_key_.emplace(canonical_key(manifest, key), nodes[key].end);
      }
    } else if (node_.end - first_ != node_.value) {
      by_position_.reserve(node_.value);
      for (uint32_t child = first_; child < node_.end; child = nodes[child].end) {
        by_position_.push_back(child);
      }
    }
  }

  // Returns the entry's node, or nothing if there is no such entry or it has been taken before.
  std::optional<uint32_t> take(const Manifest& selection, uint32_t key) {
    if (node_.kind == Kind::kDict) {
      const auto entry = by_key_.extract(canonical_key(selection, key));
      return entry ? std::optional(entry.mapped()) : std::nullopt;
    }
    const uint64_t position = integer_key(selection, key).value_or(-1);
    if (position >= node_.value || !taken_.insert(position).second) return std::nullopt;
    return by_position_.empty() ? first_ + position : by_position_[position];
  }

 private:
  const Node& node_;
  const uint32_t first_;
  std::unordered_map<std::string, uint32_t> by_key_;
  // Empty if each entry is one node, as in a list of tensors, which then costs nothing to index.
  std::vector<uint32_t> by_position_;
  std::unordered_set<uint64_t> taken_;
};

// Builds a payload out of parts of another.
class Excerpt {
 public:
  Excerpt(const Payload& whole, bool for_writing) : whole_(whole), indexer_(for_writing) {
    part_.inline_bytes = whole.inline_bytes;
    part_.keep_alive = whole.keep_alive;
    part_.fence = whole.fence;
  }

  Payload describe() && {
    copy(0, true);
    return std::move(part_);
  }

  Payload select(Reader in) && {
    selection_ = Manifest::decode(in);
    while (!in.rest().empty()) arrays_.push_back(in.text());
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
      mismatch(wanted, " is an index, but the value has ", in_.describe(index),
               " there. Give ... for all of it, or a dict of the entries to take");
    }
    if (node.kind == Kind::kTensor && add_listed_rows(node, wanted)) return;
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
    const Node& request = selection_.nodes[wanted];
    Entries entries(in_, index);
    const uint32_t copied = add({.kind = Kind::kDict, .value = request.value});
    for (uint32_t key = wanted + 1; key < request.end;) {
      const uint32_t inner = selection_.nodes[key].end;
      const std::optional<uint32_t> entry = entries.take(selection_, key);
      if (!entry)
        mismatch(inner, " is not in the value, which has ", in_.describe(index), " there");
      copy_key(key);
      select(inner, *entry);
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

  // A list that is empty, or holds lists or NumPy's integers, could also be meant for a list of
  // tensors. So it comes as a list of indices, and only here becomes one array. Returns false if
  // `wanted` is no such list.
  bool add_listed_rows(const Node& node, uint32_t wanted) {
    std::string indices, array, subscripts;
    const std::optional<std::vector<int64_t>> shape = stack(wanted, indices);
    if (!shape || shape->size() > kMaxRank) return false;
    Writer(array).put(shape->size());
    for (int64_t extent : *shape) Writer(array).put(extent);
    Writer(subscripts).put(Subscript{Subscript::Kind::kArray, int64_t(arrays_.size()), 0, 0});
    arrays_.push_back(made_here_.emplace_back(array + indices));
    add_tensor(node, made_here_.emplace_back(std::move(subscripts)), wanted);
    return true;
  }

  // Appends the indices of an int, an array or a list of those with one shape, and returns its
  // shape.
  std::optional<std::vector<int64_t>> stack(uint32_t wanted, std::string& indices) {
    const Node& request = selection_.nodes[wanted];
    if (request.kind == Kind::kBytes && selection_.text_of(request).size() == sizeof(Subscript)) {
      const auto [kind, start, stop, step] = Reader(selection_.text_of(request)).get<Subscript>();
      if (kind == Subscript::Kind::kInteger)
        return Writer(indices).put(start), std::vector<int64_t>();
      if (kind != Subscript::Kind::kArray || uint64_t(start) >= arrays_.size()) return std::nullopt;
      const IndexArray array = IndexArray::parse(arrays_[start]);
      if ((stacked_bytes_ += array.indices.size()) > kMaxRequest) return std::nullopt;
      indices += array.indices;
      return array.shape;
    }
    if (request.kind != Kind::kList) return std::nullopt;
    std::vector<int64_t> shape;
    for (uint32_t child = wanted + 1; child < request.end; child = selection_.nodes[child].end) {
      const auto inner = stack(child, indices);
      if (!inner || (child > wanted + 1 && *inner != shape)) return std::nullopt;
      shape = *inner;
    }
    shape.insert(shape.begin(), request.value);
    return shape;
  }

  // Nodes that share a tensor in the value, and have the same subscripts, share one in the result.
  void add_tensor(Node node, std::string_view subscripts, uint32_t wanted) {
    auto [known, is_new] = tensors_.try_emplace({node.value, subscripts}, out_.tensors.size());
    if (is_new) {
      TensorSpec spec = in_.tensors[node.value];
      Region region = whole_.regions[node.value];
      std::vector<int64_t> shape(in_.shape(spec).begin(), in_.shape(spec).end());
      if (!subscripts.empty()) slice(region.view, shape, spec.itemsize, subscripts, wanted);

      spec.size = region.view.size;
      if (!region.view.contiguous()) spec.pinned_by = kHost;
      spec.dtype = out_.add_text(in_.view(spec.dtype));
      spec.first_extent = out_.extents.size();
      spec.rank = shape.size();
      out_.extents.insert(out_.extents.end(), shape.begin(), shape.end());
      out_.tensors.push_back(spec);
      const bool fenced = whole_.locations[node.value] == kLocationFenced;
      part_.locations.push_back(inlining_.location_for(region, fenced));
      part_.regions.push_back(std::move(region));
    }
    node.value = known->second;
    add(node);
  }

  void slice(View& view, std::vector<int64_t>& shape, size_t itemsize, std::string_view subscripts,
             uint32_t wanted) try {
    Indexer::Result part = indexer_.apply(view, itemsize, shape, subscripts, arrays_);
    view = std::move(part.view);
    shape = std::move(part.shape);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kMismatch) throw;
    mismatch(wanted, " ", error.what());
  }

  const Payload& whole_;
  const Manifest& in_ = whole_.manifest;
  Payload part_;
  Manifest& out_ = part_.manifest;
  Manifest selection_;
  std::vector<std::string_view> arrays_;
  std::deque<std::string> made_here_;  // the subscripts and arrays that are not in the request
  size_t stacked_bytes_ = 0;
  Indexer indexer_;
  Inlining inlining_{whole_.inline_bytes};
  std::map<std::pair<size_t, std::string_view>, size_t> tensors_;
};

}  // namespace

Payload apply_request(const Payload& publication, std::string_view request, bool for_writing) {
  Reader in(request);
  Excerpt excerpt(publication, for_writing);
  return in.get<char>() == kDescribe ? std::move(excerpt).describe()
                                     : std::move(excerpt).select(in);
}

}  // namespace tx
