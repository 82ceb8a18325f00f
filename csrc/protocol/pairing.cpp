#include "protocol/pairing.h"

#include <algorithm>
#include <unordered_map>

namespace tx {
namespace {

enum class Role { kPlain, kTensor, kSequence, kDict };

Role role_of(const Node& node) {
  switch (node.kind) {
    case Kind::kTensor:
      return Role::kTensor;
    case Kind::kList:
    case Kind::kTuple:
      return Role::kSequence;
    case Kind::kDict:
      return Role::kDict;
    default:
      return Role::kPlain;
  }
}

class Pairer {
 public:
  Pairer(const Manifest& message, const Manifest& into, const char* name)
      : message_(message), into_(into), name_(name) {
    tensors.reserve(into_.tensors.size());
    match(0, 0);
  }

  std::vector<Pair> tensors, containers;

 private:
  template <class... Parts>
  [[noreturn]] void mismatch(uint32_t into_node, const Parts&... problem) const {
    throw Error(ErrorCode::kMismatch, name_, into_.path_to(into_node), problem...,
                ". Nothing was written.");
  }

  void match(uint32_t message_node, uint32_t into_node) {
    Pair named{message_node, into_node};  // the nodes that an error describes
    auto refuse = [&] {
      mismatch(named.into_node, " is ", into_.describe(named.into_node), ", but the message has ",
               message_.describe(named.message_node));
    };
    while (message_.nodes[message_node].kind == Kind::kCustom ||
           into_.nodes[into_node].kind == Kind::kCustom) {
      const std::string_view signature = into_.signature_of(into_node);
      if (!signature.empty() && signature != message_.signature_of(message_node)) refuse();
      const bool is_target = into_.nodes[into_node].is_target;
      if (is_target) containers.push_back({message_node, into_node});
      // A codec can fill its target from a container of another type only if their contents match.
      const bool is_strict = is_target && message_.nodes[message_node].is_custom_container() &&
                             message_.short_name_of(message_node) != into_.short_name_of(into_node);
      message_node = message_.contents_of(message_node);
      into_node = into_.contents_of(into_node);
      if (!is_strict && !message_.holds_targets(message_node) && !into_.holds_targets(into_node))
        return;
    }
    const Node &sent = message_.nodes[message_node], &given = into_.nodes[into_node];
    Role role = role_of(sent);
    if (role != role_of(given) || (role == Role::kSequence && sent.value != given.value) ||
        (role == Role::kTensor && !same_type(sent, given))) {
      if (!into_.signature_of(named.into_node).empty()) named = {message_node, into_node};
      refuse();
    }
    if (role == Role::kTensor) tensors.push_back({message_node, into_node});
    if (role == Role::kDict) match_dicts(message_node, into_node);
    if (role == Role::kSequence) {
      for (++message_node, ++into_node; message_node < sent.end;) {
        match(message_node, into_node);
        message_node = message_.nodes[message_node].end;
        into_node = into_.nodes[into_node].end;
      }
    }
  }

  bool same_type(const Node& sent, const Node& given) const {
    const TensorSpec &a = message_.tensors[sent.value], &b = into_.tensors[given.value];
    return a.itemsize == b.itemsize && message_.view(a.dtype) == into_.view(b.dtype) &&
           std::ranges::equal(message_.shape(a), into_.shape(b));
  }

  static uint32_t next_key(const Manifest& manifest, uint32_t key) {
    return manifest.nodes[manifest.nodes[key].end].end;
  }

  void match_dicts(uint32_t message_node, uint32_t into_node) {
    const uint32_t message_end = message_.nodes[message_node].end,
                   into_end = into_.nodes[into_node].end;
    uint32_t key = message_node + 1, into_key = into_node + 1;
    // Most dicts have the same strings in the same order, and need no index.
    for (; key < message_end && into_key < into_end; key = next_key(message_, key)) {
      const Node &sent = message_.nodes[key], &given = into_.nodes[into_key];
      if (sent.kind != Kind::kStr || given.kind != Kind::kStr) break;
      if (message_.text_of(sent) != into_.text_of(given)) break;
      match(sent.end, given.end);
      into_key = next_key(into_, into_key);
    }

    std::unordered_map<std::string, uint32_t> unmatched;
    for (; into_key < into_end; into_key = next_key(into_, into_key)) {
      unmatched.emplace(canonical_key(into_, into_key), into_key);
    }
    for (; key < message_end; key = next_key(message_, key)) {
      auto found = unmatched.extract(canonical_key(message_, key));
      if (!found) {
        mismatch(into_node, "[", message_.literal(key), "] is missing, but the message has ",
                 message_.describe(message_.nodes[key].end), " there");
      }
      match(message_.nodes[key].end, into_.nodes[found.mapped()].end);
    }
    if (!unmatched.empty()) {
      auto first =
          std::ranges::min_element(unmatched, {}, [](auto& entry) { return entry.second; });
      uint32_t value = into_.nodes[first->second].end;
      mismatch(value, " is ", into_.describe(value), ", but the message has no such key");
    }
  }

  const Manifest& message_;
  const Manifest& into_;
  const char* const name_;
};

}  // namespace

std::string canonical_key(const Manifest& manifest, uint32_t key) {
  std::string identity;
  Writer out(identity);
  for (uint32_t i = key; i < manifest.nodes[key].end; ++i) {
    // As in Python, a NumPy scalar is the same key as the plain value that it equals.
    if (manifest.nodes[i].kind == Kind::kScalar && manifest.nodes[i + 3].kind != Kind::kNone)
      i += 3;
    const Node& node = manifest.nodes[i];
    out.put(node.kind == Kind::kBool ? Kind::kInt : node.kind);
    node.has_text() ? out.text(manifest.text_of(node)) : out.put(node.value);
    if (node.kind == Kind::kCustom) out.text(manifest.short_name_of(i++));
  }
  return identity;
}

std::optional<int64_t> integer_key(const Manifest& manifest, uint32_t key) {
  const std::string identity = canonical_key(manifest, key);
  Reader in(identity);
  return in.get<Kind>() == Kind::kInt ? std::optional(in.get<int64_t>()) : std::nullopt;
}

std::vector<Pair> pair_up(const Manifest& message, const Manifest& into, const char* name) {
  return Pairer(message, into, name).tensors;
}

std::vector<Pair> pair_up_containers(const Manifest& message, const Manifest& into) {
  return Pairer(message, into, "into").containers;
}

}  // namespace tx
