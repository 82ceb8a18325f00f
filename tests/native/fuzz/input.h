// Reads the fuzzer's bytes as numbers, strings and values. Any bytes will do for each.
#pragma once

#include "protocol/selection.h"
#include "value.h"

namespace tx::test {

class Input {
 public:
  explicit Input(std::string_view bytes) : rest_(bytes) {}

  bool empty() const { return rest_.empty(); }
  std::string_view rest() { return std::exchange(rest_, {}); }
  uint8_t byte() { return empty() ? 0 : take(1)[0]; }

  // A digit is itself, which keeps the seeds readable, and '#' is followed by all 64 bits.
  uint64_t number() {
    uint64_t number = byte();
    if (number != '#') return uint8_t(number - '0');
    take(8).copy(reinterpret_cast<char*>(&number), 8);
    return number;
  }

  // Two bytes of length, and then that many.
  std::string_view string() {
    const size_t low = byte();
    return take(low | byte() << 8);
  }

  // A recipe gives a well-formed value, which mutating a manifest seldom would:
  //
  //   [..] (..) {..}   a list, a tuple, a dict       <.   a custom container around a value
  //   iN bN sN yN xN   an int, a bool, a str, bytes, a NumPy scalar
  //   tLSWRE..  oLSWRE..   a tensor, inline or offered: layout, signs, log2 of the item's width,
  //                        rank, and each extent
  //   OLN   a large one: N = 0 can be copied directly, and N = 1 lent
  //   gLSWRE..   a tensor on a GPU
  //   =N    tensor N again                           zN(KABC)..   N subscripts of a selection
  //   -     at the top, no value at all; elsewhere None, like any other letter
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
  static constexpr size_t kDeepest = 12;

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
    } else if (depth < kDeepest && (letter == '(' || (letter == '[' && !in_key))) {
      const uint32_t sequence = value.add(letter == '(' ? Kind::kTuple : Kind::kList);
      while (more()) add_to(value, depth + 1, in_key);
      value.close(sequence);
    } else if (in_key || depth >= kDeepest) {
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
      add_to(value, depth + 1, false);
      value.close(custom);
    } else if (letter == 't' || letter == 'o') {
      value.add_tensor(small_form(letter == 't'));
    } else if (letter == 'g') {
      Value::Form form = small_form(false);
      form.device = 0;
      value.add_tensor(form);
    } else if (letter == 'O' && large_left_ > 0) {
      --large_left_;
      const auto layout = Value::Layout(number() % 4);
      value.add_tensor({.shape = {4, number() % 2 ? 65536 : 8192}, .layout = layout});
    } else if (letter == '=' && tensors > 0) {
      value.add(Kind::kTensor, number() % tensors);
    } else {
      value.add(Kind::kNone);
    }
  }

  // Whether a container goes on. Any closing bracket ends it.
  bool more() {
    const bool closes = rest_.find_first_of(")]}") == 0;
    take(closes);
    return !closes && !empty();
  }

  Value::Form small_form(bool inlined) {
    Value::Form form{.shape = {}, .layout = Value::Layout(number() % 4), .inlined = inlined};
    const uint8_t signs = number() % 4;
    form.itemsize = 1 << number() % 5;
    form.signs = form.itemsize > 1 ? signs : 0;
    for (size_t rank = number() % 4; rank > 0; --rank) form.shape.push_back(number() % 10);
    return form;
  }

  std::string subscripts() {
    std::string packed;
    for (size_t count = number() % 8; count > 0; --count) {
      Writer(packed).put(Subscript{Subscript::Kind(number() % 4), bound(), bound(), bound()});
    }
    return packed;
  }

  // The bytes below '0' are the negative numbers.
  int64_t bound() { return rest_.starts_with('#') ? int64_t(number()) : int8_t(number()); }

  std::string_view rest_;
  size_t large_left_ = 3;  // they are slow
};

// The head that announces a value.
inline std::string head_of(const Payload& value, std::string_view tag, bool with_addresses) {
  OutgoingMessage message;
  message.describe(value, tag);
  message.fill(value, false);
  message.locate(with_addresses);
  return message.head;
}

// A fetch's request for a selection, or for all if there is none.
inline std::string request_of(const Value& selection) {
  if (selection.payload.manifest.nodes.empty()) return "";
  std::string request(1, kSelect);
  Writer out(request);
  selection.payload.manifest.encode(out);
  return request;
}

}  // namespace tx::test
