// Decodes a fuzzer input into numbers, strings and values. Any bytes are valid, and reading past
// the end of the input is harmless. Not thread-safe.
//
// The targets in parsers.h and frames.h describe their inputs in terms of these fields:
//
//   BYTE     Any one byte.
//   NUMBER   One byte, minus '0', modulo 256. So a digit is itself, which keeps the seeds readable,
//            and ':' is 10, ';' is 11, 'A' is 17. Or '#' and then 8 bytes, little-endian.
//   STRING   A length in 2 bytes, little-endian, and then that many bytes.
//   VALUE    A recipe for a well-formed value, which mutating a manifest would seldom give.
//
// In a recipe, c is a BYTE, and N, L, S, W, R, E, K, A, B and C are NUMBERs. A number that is out
// of range wraps around.
//
//   [...]  (...)   A list or a tuple of the values inside.
//   {...}          A dict: key, value, key, value. A key is a scalar or a tuple, or becomes None.
//   <VALUE         A custom container (an OrderedDict) around one value.
//   iN  bN  xN     An int, a bool, a NumPy scalar.
//   sc  yc         A str or a bytes, of one character.
//   tLSWRE...      An inline tensor.
//                    L  its layout: 0 contiguous, 1 gapped, 2 transposed, 3 reversed
//                    S  its Sign bits, 0 to 3 (see memory/local_copy.h)
//                    W  log2 of its item size, 0 to 4
//                    R  its rank, 0 to 3
//                    E  an extent, 0 to 9, for each axis
//   oLSWRE...      The same, but offered.
//   gLSWRE...      The same, but offered and on a GPU.
//   OLN            A large offered tensor. N = 0 gives 32 KiB, enough for the direct copy.
//                  N = 1 gives 256 KiB, enough for a zero-copy send. An input may have three.
//                  Its layout may also be 4: indexed.
//   =N             The value's tensor number N again, counting from 0.
//   zN(KABC)...    A leaf of a selection, with N subscripts. K is the kind (0 ellipsis, 1 new axis,
//                  2 integer, 3 slice, 4 array), and A, B and C are the start, the stop and the
//                  step. These three are signed, so '/' is -1. The brackets are not written.
//   -              As the whole recipe, no value at all: no `into`, or no selection.
//   anything else  None.
//
// For example, "{sao00213sbi7}" is {"a": an offered tensor of three 4-byte items, "b": 7}.
#pragma once

#include "protocol/outgoing_message.h"
#include "protocol/selection.h"
#include "value.h"

namespace tx::test {

class Input {
 public:
  explicit Input(std::string_view bytes) : rest_(bytes) {}

  bool empty() const { return rest_.empty(); }
  std::string_view rest() { return std::exchange(rest_, {}); }
  uint8_t byte() { return empty() ? 0 : take(1)[0]; }

  // Reads a NUMBER.
  uint64_t number() {
    uint64_t number = byte();
    if (number != '#') return uint8_t(number - '0');
    take(8).copy(reinterpret_cast<char*>(&number), 8);
    return number;
  }

  // Reads a STRING.
  std::string_view string() {
    const size_t low = byte();
    return take(low | byte() << 8);
  }

  // Reads a VALUE. For "-", the manifest of the result has no nodes.
  Value value() {
    Value value;
    if (rest_.starts_with('-')) {
      take(1);
    } else {
      add_to(value, 0, false);
    }
    return value;
  }

 private:
  static constexpr size_t kMaxDepth = 12;

  std::string_view take(size_t size) {
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  void add_to(Value& value, size_t depth, bool in_key) {
    const char letter = byte();
    const size_t tensors = value.memory.size();
    if (letter == 'i' || letter == 'b') {
      value.add(letter == 'i' ? Kind::kInt : Kind::kBool, number());
    } else if (letter == 's' || letter == 'y') {
      value.add_text(letter == 's' ? Kind::kStr : Kind::kBytes, take(1));
    } else if (letter == 'z') {
      value.add_text(Kind::kBytes, subscripts());
    } else if (letter == 'x') {
      const uint32_t scalar = value.add(Kind::kScalar);
      value.add_text(Kind::kStr, "uint8");
      value.add_text(Kind::kBytes, "?");
      value.add(Kind::kInt, number());
      value.close(scalar);
    } else if (depth < kMaxDepth && (letter == '(' || (letter == '[' && !in_key))) {
      const uint32_t sequence = value.add(letter == '(' ? Kind::kTuple : Kind::kList);
      while (more()) add_to(value, depth + 1, in_key);
      value.close(sequence);
    } else if (in_key || depth >= kMaxDepth) {
      value.add(Kind::kNone);
    } else if (letter == '{') {
      const uint32_t dict = value.add(Kind::kDict);
      while (more()) {
        add_to(value, depth + 1, true);
        add_to(value, depth + 1, false);
      }
      value.close(dict);
    } else if (letter == '<') {
      const uint32_t custom = value.add(Kind::kCustom);
      value.add_text(Kind::kStr, "OrderedDict");
      value.add(Kind::kNone);
      value.add(Kind::kNone);
      add_to(value, depth + 1, false);
      value.close(custom);
    } else if (letter == 't' || letter == 'o') {
      value.add_tensor(small_tensor_options(letter == 't'));
    } else if (letter == 'g') {
      Value::TensorOptions options = small_tensor_options(false);
      options.device = 0;
      value.add_tensor(options);
    } else if (letter == 'O' && large_left_ > 0) {
      --large_left_;
      const auto layout = Value::Layout(number() % 5);
      value.add_tensor({.shape = {4, number() % 2 ? 65536 : 8192}, .layout = layout});
    } else if (letter == '=' && tensors > 0) {
      value.add(Kind::kTensor, number() % tensors);
    } else {
      value.add(Kind::kNone);
    }
  }

  // Returns whether the current container has another item. Any closing bracket ends the container,
  // and is consumed.
  bool more() {
    const bool closes = rest_.find_first_of(")]}") == 0;
    take(closes);
    return !closes && !empty();
  }

  Value::TensorOptions small_tensor_options(bool inlined) {
    Value::TensorOptions options{
        .shape = {}, .layout = Value::Layout(number() % 4), .inlined = inlined};
    const uint8_t signs = number() % 4;
    options.itemsize = 1 << number() % 5;
    options.signs = options.itemsize > 1 ? signs : 0;
    for (size_t rank = number() % 4; rank > 0; --rank) options.shape.push_back(number() % 10);
    return options;
  }

  std::string subscripts() {
    std::string packed;
    for (size_t count = number() % 8; count > 0; --count) {
      Writer(packed).put(Subscript{Subscript::Kind(number() % 5), bound(), bound(), bound()});
    }
    return packed;
  }

  // Reads a signed NUMBER: the bytes below '0' are negative.
  int64_t bound() { return rest_.starts_with('#') ? int64_t(number()) : int8_t(number()); }

  std::string_view rest_;
  size_t large_left_ = 3;  // large tensors are limited because they slow the fuzzer down
};

// Returns the encoded head of a message with this value and tag.
inline std::string head_of(const Payload& value, std::string_view tag, bool with_addresses) {
  OutgoingMessage message;
  message.describe(value, tag);
  message.fill(value, false);
  std::set<shared::SegmentPtr> segments;
  message.locate(with_addresses, segments);
  return message.head;
}

// Returns a fetch's request for `selection`, or for the whole publication if `selection` is empty.
inline std::string request_of(const Value& selection) {
  if (selection.payload.manifest.nodes.empty()) return "";
  std::string request(1, kSelect);
  Writer out(request);
  selection.payload.manifest.encode(out);
  return request;
}

}  // namespace tx::test
