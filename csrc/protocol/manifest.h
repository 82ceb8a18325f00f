// A manifest is a value without its tensors' bytes: its structure, plain leaves, dtypes and shapes.
//
// It is four flat arrays, so that encoding is four copies and decoding is four copies and a check.
// After decode() every index in it can be trusted. It is plain data, with no lock of its own.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "base/bytes.h"

namespace tx {

constexpr size_t kMaxDepth = 256;
constexpr size_t kMaxManifestSize = 256 * MiB;  // about three million tensors

enum class Kind : uint8_t {
  // Leaves, with what Node::value holds.
  kNone,
  kBool,
  kInt,
  kFloat,       // the bits
  kBigInt,      // text: hexadecimal
  kStr,         // text: UTF-8
  kTensorInfo,  // text: in place of a tensor that is only described
  kBytes,       // text
  kLongStr,     // the index of a tensor of bytes, so that a long leaf moves as tensors do
  kLongBytes,   // likewise
  kTensor,      // the index of the tensor
  // Branches. Node::value is the number of children, which follow in order.
  kList,
  kTuple,
  kDict,    // keys and values in turn
  kScalar,  // a NumPy scalar: its dtype (kStr), its bytes (kBytes), and the plain leaf that it
            // equals as a key, or None
  // Any other type, as its codec has flattened it (see tensorxfer/_values/codecs). Its children are
  // the codec's name (kStr) and the contents. A container has two more between those: its signature
  // (kStr or None), and its attributes.
  kCustom,
};

enum class Library : uint8_t { kNumpy, kTorch, kJax, kCupy };

// A piece of Manifest::text.
struct Text {
  uint32_t offset, size;
};

struct Node {
  Kind kind;
  Library library = {};    // of a kTensor
  uint16_t is_target = 0;  // a kCustom in `into` that its codec completes after the transfer
  uint32_t end = 0;        // the index of the first node after this one's descendants
  uint64_t value = 0;

  bool is_branch() const { return kind >= Kind::kList; }
  bool is_custom_container() const { return kind == Kind::kCustom && value == 4; }
  bool has_text() const { return kind >= Kind::kBigInt && kind <= Kind::kBytes; }
  bool has_tensor() const { return kind >= Kind::kLongStr && kind <= Kind::kTensor; }
};

// Several nodes may name one tensor: that is how tied weights cross once.
struct TensorSpec {
  uint64_t size;  // in bytes
  Text dtype;     // "float32", "bfloat16", or JSON for an unusual NumPy dtype
  uint32_t itemsize;
  uint32_t first_extent;
  uint32_t rank;
  // The Sign bits, which say how the values differ from their bytes (torch's conj and neg views).
  uint8_t signs;
  int8_t pinned_by = -1;  // as in Region
  int16_t device;         // the GPU's ordinal in the owner's process, or kHost
};

struct Manifest {
  std::vector<Node> nodes;  // in preorder
  std::vector<TensorSpec> tensors;
  std::vector<int64_t> extents;
  std::string text;

  void clear();
  Text add_text(std::string_view piece);
  size_t encoded_size() const;
  void encode(Writer& out) const;
  static Manifest decode(Reader& in);

  std::string_view view(Text piece) const { return {text.data() + piece.offset, piece.size}; }
  std::string_view text_of(const Node& node) const { return view(std::bit_cast<Text>(node.value)); }
  std::span<const int64_t> shape(const TensorSpec& tensor) const {
    return {extents.data() + tensor.first_extent, tensor.rank};
  }
  // These return the contents of a kCustom node; the second however deeply they are wrapped, up to
  // a leaf. Any other node is returned as is.
  uint32_t contents_of(uint32_t node) const;
  uint32_t unwrap(uint32_t node) const;
  // A container of `into` that has a signature fits only one with the same. Returns "" for none.
  std::string_view signature_of(uint32_t node) const;
  // The last part of a kCustom node's name. Its module's name may differ between processes.
  std::string_view short_name_of(uint32_t node) const;
  // Whether the node, or one below it, is a tensor or a container that is a target.
  bool holds_targets(uint32_t node) const;
  // Whether `select` and `describe` take a kCustom node whole, as they do a date. It holds no
  // tensor, and is not a container like a dict or a list.
  bool is_custom_leaf(uint32_t node) const;

  // Text for error messages. path_to() gives `["layers"][2]`, describe() gives `float32[768, 3]` or
  // `a dict`, and literal() gives a key such as `"bias"`.
  std::string path_to(uint32_t node) const;
  std::string describe(uint32_t node) const;
  std::string literal(uint32_t node) const;
};

}  // namespace tx
