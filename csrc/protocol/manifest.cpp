#include "protocol/manifest.h"

#include <algorithm>
#include <utility>

#include "memory/local_copy.h"

namespace tx {
namespace {

constexpr uint64_t kMaxValueSize = uint64_t(1) << 56;  // so that sums of sizes cannot overflow
constexpr size_t kLongest = 200;                       // of a piece of text in an error

void check_text(const Manifest& manifest, Text piece) {
  require(uint64_t(piece.offset) + piece.size <= manifest.text.size(), "text is out of range");
}

void check_tensors(const Manifest& manifest) {
  uint64_t total = 0;
  for (const TensorSpec& tensor : manifest.tensors) {
    check_text(manifest, tensor.dtype);
    require(tensor.rank <= kMaxRank &&
                uint64_t(tensor.first_extent) + tensor.rank <= manifest.extents.size(),
            "a shape is out of range");
    // As in NumPy, the extents of an empty tensor must not overflow either.
    int64_t span = std::max<int64_t>(tensor.itemsize, 1);
    bool empty = tensor.itemsize == 0;
    for (int64_t extent : manifest.shape(tensor)) {
      empty |= extent == 0;
      require(extent == 0 || (extent > 0 && !__builtin_mul_overflow(span, extent, &span)),
              "a shape overflows");
    }
    require(tensor.size == uint64_t(empty ? 0 : span), "a size does not fit its shape");
    require(tensor.device >= kHost && tensor.pinned_by >= kHost, "a device is out of range");
    require((total += tensor.size) <= kMaxValueSize, "the sizes overflow");
    require(tensor.signs == 0 || (tensor.signs <= (kNegateReal | kNegateImaginary) &&
                                  std::has_single_bit(tensor.itemsize) && tensor.itemsize >= 2 &&
                                  tensor.itemsize <= 16),
            "signs are out of range");
  }
}

// If leaves could share text, a short manifest could expand to terabytes of keys.
void check_leaf_text(const Manifest& manifest) {
  uint64_t total = 0;
  for (const Node& node : manifest.nodes) {
    if (!node.has_text()) continue;
    check_text(manifest, std::bit_cast<Text>(node.value));
    total += manifest.text_of(node).size();
  }
  require(total <= manifest.text.size(), "leaves share their text");
}

// Returns the index of the node after this one's descendants.
uint32_t check_node(const Manifest& manifest, uint32_t index, size_t depth) {
  require(index < manifest.nodes.size() && depth <= kMaxDepth, "the structure is out of range");
  const Node& node = manifest.nodes[index];
  require(node.kind <= Kind::kCustom && node.library <= Library::kCupy, "a kind is unknown");
  if (node.has_tensor()) require(node.value < manifest.tensors.size(), "a tensor is missing");

  uint32_t next = index + 1;
  for (uint64_t child = 0; node.is_branch() && child < node.value; ++child) {
    next = check_node(manifest, next, depth + 1);
  }
  require(node.end == next, "the structure is inconsistent");

  auto child_is = [&](uint32_t child, Kind kind) {
    return manifest.nodes[index + 1 + child].kind == kind;
  };
  require(
      (node.kind != Kind::kDict || node.value % 2 == 0) &&
          (node.kind != Kind::kCustom ||
           ((node.value == 2 || node.value == 4) && child_is(0, Kind::kStr))) &&
          (!node.is_custom_container() || child_is(1, Kind::kStr) || child_is(1, Kind::kNone)) &&
          (node.kind != Kind::kScalar ||
           (node.value == 3 && child_is(0, Kind::kStr) && child_is(1, Kind::kBytes))),
      "a container has the wrong children");
  return next;
}

}  // namespace

void Manifest::clear() {
  nodes.clear();
  tensors.clear();
  extents.clear();
  text.clear();
}

Text Manifest::add_text(std::string_view piece) {
  Text added{uint32_t(text.size()), uint32_t(piece.size())};
  text += piece;
  return added;
}

size_t Manifest::encoded_size() const {
  return 4 * sizeof(uint32_t) + nodes.size() * sizeof(Node) + tensors.size() * sizeof(TensorSpec) +
         extents.size() * sizeof(int64_t) + text.size();
}

void Manifest::encode(Writer& out) const {
  out.array(nodes).array(tensors).array(extents).text(text);
}

Manifest Manifest::decode(Reader& in) {
  Manifest manifest{in.array<Node>(), in.array<TensorSpec>(), in.array<int64_t>(),
                    std::string(in.text())};
  check_tensors(manifest);
  check_leaf_text(manifest);
  require(check_node(manifest, 0, 0) == manifest.nodes.size(), "there are stray nodes");
  return manifest;
}

uint32_t Manifest::contents_of(uint32_t node) const {
  if (nodes[node].kind != Kind::kCustom) return node;
  return nodes[node].is_custom_container() ? nodes[node + 3].end : node + 2;
}

uint32_t Manifest::unwrap(uint32_t node) const {
  while (nodes[node].kind == Kind::kCustom && !is_custom_leaf(node)) node = contents_of(node);
  return node;
}

std::string_view Manifest::signature_of(uint32_t node) const {
  const bool has_one = nodes[node].is_custom_container() && nodes[node + 2].kind == Kind::kStr;
  return has_one ? text_of(nodes[node + 2]) : "";
}

std::string_view Manifest::short_name_of(uint32_t node) const {
  const std::string_view name = text_of(nodes[node + 1]);
  return name.substr(name.find_last_of(".:") + 1);
}

bool Manifest::holds_targets(uint32_t node) const {
  return std::any_of(nodes.begin() + node, nodes.begin() + nodes[node].end,
                     [](const Node& one) { return one.kind == Kind::kTensor || one.is_target; });
}

bool Manifest::is_custom_leaf(uint32_t node) const {
  return nodes[node].kind == Kind::kCustom && !holds_targets(node) &&
         (!nodes[node].is_custom_container() || !signature_of(node).empty());
}

// This also serves a manifest that is still being built, where an open branch's `end` is 0.
std::string Manifest::path_to(uint32_t target) const {
  std::string path;
  for (uint32_t parent = 0; parent != target;) {
    uint32_t child = parent + 1, previous = child;
    size_t position = 0;
    for (; child != target && nodes[child].end != 0 && nodes[child].end <= target; ++position) {
      previous = std::exchange(child, nodes[child].end);
    }
    Kind kind = nodes[parent].kind;
    if (kind == Kind::kDict && position % 2 == 0) break;  // within a key: name its dict
    if (kind == Kind::kDict) path += concat("[", literal(previous), "]");
    if (kind == Kind::kList || kind == Kind::kTuple) path += concat("[", position, "]");
    parent = child;
  }
  return path;
}

std::string Manifest::describe(uint32_t index) const {
  const Node& node = nodes[index];
  switch (node.kind) {
    case Kind::kCustom:
      if (!signature_of(index).empty()) return std::string(signature_of(index).substr(0, kLongest));
      return is_custom_leaf(index) ? "a plain value" : describe(contents_of(index));
    case Kind::kTensor: {
      const TensorSpec& tensor = tensors[node.value];
      std::string dimensions;
      for (int64_t extent : shape(tensor))
        dimensions += concat(dimensions.empty() ? "" : ", ", extent);
      return concat(view(tensor.dtype), "[", dimensions, "]");
    }
    case Kind::kList:
      return concat("a list of ", node.value);
    case Kind::kTuple:
      return concat("a tuple of ", node.value);
    case Kind::kDict:
      return "a dict";
    case Kind::kNone:
      return "None";
    default:
      return "a plain value";
  }
}

std::string Manifest::literal(uint32_t index) const {
  const Node& node = nodes[index];
  switch (node.kind) {
    case Kind::kNone:
      return "None";
    case Kind::kBool:
      return node.value ? "True" : "False";
    case Kind::kInt:
      return std::to_string(int64_t(node.value));
    case Kind::kFloat:
      return concat(std::bit_cast<double>(node.value));
    case Kind::kBigInt:
      return std::string(text_of(node).substr(0, kLongest));
    case Kind::kStr:
    case Kind::kBytes:
      return concat(node.kind == Kind::kStr ? "\"" : "b\"", text_of(node).substr(0, kLongest),
                    "\"");
    case Kind::kScalar:
      return literal(index + 3);
    case Kind::kCustom:
      return concat(short_name_of(index).substr(0, kLongest), "(", literal(contents_of(index)),
                    ")");
    case Kind::kTuple: {
      std::string items;
      for (uint32_t child = index + 1; child < node.end && items.size() < kLongest;
           child = nodes[child].end) {
        items += concat(items.empty() ? "" : ", ", literal(child));
      }
      return concat("(", items, ")");
    }
    default:
      return "...";
  }
}

}  // namespace tx
