// The fuzz targets that each feed one parser. For any input, a parser must succeed or throw an
// Error. Each target also checks the properties that the parser's callers rely on.
//
// input.h defines the fields NUMBER and VALUE. Single-threaded.
#pragma once

#include "fuzz/input.h"
#include "protocol/handshake.h"
#include "test_endpoint.h"

namespace tx::test {

// ---- Addresses and tickets ----

inline bool same(const Address& a, const Address& b) {
  return a.host == b.host && a.port == b.port && a.id == b.id && a.secret == b.secret;
}

inline bool same(const Ticket& a, const Ticket& b) {
  return same(a.owner, b.owner) && a.publication == b.publication;
}

// Targets 'a' (an Address) and 't' (a Ticket). The input is the text to parse.
template <class Parsed>
void fuzz_text(Input in) {
  std::optional<Parsed> parsed;
  try {
    parsed = Parsed::parse(in.rest());
  } catch (const Error& error) {
    return check(error.code() == ErrorCode::kBadValue,
                 "malformed text throws an error other than kBadValue");
  }
  check(same(Parsed::parse(parsed->text()), *parsed),
        "an address or a ticket changes when printed and parsed");
}

// ---- The handshake ----

inline const Address kDialer{"dialer", 1, {1, 1}, {2, 3}}, kAcceptor{"::1", 2, {1, 5}, {7, 11}};

inline Handshake dialer(Purpose purpose, const Address& self = kDialer) {
  return Handshake::dial({self, {}, false}, {purpose, kAcceptor.id, 0, {}}, kAcceptor.secret);
}

inline Handshake acceptor() {
  return Handshake::accept({kAcceptor, {}, false}, [](const auto&) { return kAcceptor.secret; });
}

// Feeds `bytes` to the handshake until it is done, at most `at_once` bytes at a time.
inline void feed(Handshake& handshake, std::string_view bytes, size_t at_once = 1 * KiB) {
  while (!bytes.empty() && !handshake.done()) {
    const std::string_view piece = bytes.substr(0, std::min(handshake.bytes_needed(), at_once));
    check(!piece.empty(), "a handshake wants no more bytes, but is not done");
    bytes.remove_prefix(piece.size());
    handshake.feed(piece);
  }
}

// Runs a whole handshake. Returns the bytes that the dialer sent, and those that the acceptor sent.
inline std::pair<std::string, std::string> run_handshake(Handshake dialer, Handshake acceptor) {
  std::pair<std::string, std::string> sent;
  for (int round = 0; round < 2; ++round) {
    sent.first += dialer.output();
    feed(acceptor, dialer.output());
    sent.second += acceptor.output();
    feed(dialer, acceptor.output());
  }
  return sent;
}

// Target 'g'. The input is:
//   NUMBER     0: the rest is fed to an acceptor. 1: it is fed to a dialer. 2: it is the host name
//              in the address of a dialer that has the key.
//   NUMBER     log2 of the most bytes to feed at a time, 0 to 9
//   the rest
inline void fuzz_handshake(Input in) try {
  const size_t side = in.number() % 3, at_once = 1 << in.number() % 10;
  if (side == 2) {  // a dialer that has the key can sign any text as its address
    Address self = kDialer;
    self.host = in.rest();
    return void(run_handshake(dialer(Purpose::kMessages, self), acceptor()));
  }
  Handshake handshake = side == 0 ? acceptor() : dialer(Purpose::kMessages);
  feed(handshake, in.rest(), at_once);
  if (!handshake.done()) return;
  const Address &claimed = handshake.peer().address, &genuine = side == 0 ? kDialer : kAcceptor;
  check(claimed.redacted() == genuine.redacted(), "a forged introduction is accepted");
} catch (const Error& error) {
  Handshake::refusal(error);
}

// ---- Heads, and the manifests in them ----

// Reads the parts of a received message that rebuilding its value in Python would read.
inline void check_result(const IncomingMessage& message) {
  const Manifest& manifest = message.manifest;
  auto pair = message.binding.pairs().begin();
  for (uint32_t index = 0; index < manifest.nodes.size(); ++index) {
    const Node& node = manifest.nodes[index];
    if (node.has_text()) std::string(manifest.text_of(node));
    if (pair != message.binding.pairs().end() && pair->message_node == index) {
      ++pair;
    } else if (node.has_tensor() &&
               !(node.kind == Kind::kTensor && message.binding.output_of(node))) {
      check(bool(message.blocks[node.value]), "a tensor of the result has no memory");
    }
  }
  check(pair == message.binding.pairs().end(), "the pairs are out of order");
}

// The one block of the shared pool that heads may name, whatever id they give its segment.
inline const shared::Location& shared_block() {
  static const pool::Block block = shared::allocate(64 * KiB);
  static const shared::Location location = *shared::locate({block.get(), 1});
  return location;
}

// Target 'h'. Parses a head, and takes it through the steps of a receive. The input is:
//   NUMBER     the OutputLocation of new tensors: 0 as sent, 1 host, 2 GPU
//   VALUE      the receive's `into`
//   the rest   the encoded head
inline void fuzz_head(Input in) try {
  const auto output_location = OutputLocation(in.number() % 3);
  Value into = in.value();
  const std::string_view head = in.rest();
  IncomingMessage message(std::string(head), [](uint64_t) { return shared_block().segment; });

  const Manifest& manifest = message.manifest;
  std::string again;
  Writer out(again);
  manifest.encode(out.text(message.tag));
  check(head.starts_with(again), "a manifest changes when decoded and encoded");
  for (uint32_t node = 0; node < std::min<size_t>(manifest.nodes.size(), 16); ++node) {
    manifest.path_to(node) + manifest.describe(node) + manifest.literal(node);
  }
  check(canonical_key(manifest, 0).size() <= head.size(), "a key is longer than its whole head");

  message.bind(into.payload.manifest.nodes.empty() ? nullptr : &into.payload, output_location);
  if (message.binding.needs_outputs()) return void(message.binding.output_specs());
  message.choose_destinations(true);
  for (const IncomingMessage::Offered& offered : message.offered()) {
    if (offered.index < 16) message.path_of(offered.index);
  }
  for (const auto& [from, to, mapping] : message.direct_reads(true)) {
    const Run last = from.run_at(from.size - 1, 1);
    const shared::Segment& segment = *shared_block().segment;
    check(!mapping || size_t(from.data - segment.data() + last.offset) < segment.size(),
          "a tensor reaches outside its segment");
  }
  message.note_copied();
  message.pull();
  for (size_t i = 0; i < manifest.tensors.size(); ++i) {
    const TensorSpec& spec = manifest.tensors[i];
    if (const View* view = message.shared_view(i))
      Layout::of(*view, spec.itemsize, manifest.shape(spec));
  }
  if (message.size > 1 * MiB) return;
  for (const Placement& placement : message.place()) {
    for (const auto& target : placement.targets) {
      place(placement.from, target, 0, placement.from.view.size);
    }
  }
  message.take_uploads();
  check_result(message);
} catch (const Error&) {
}

// ---- Selections ----

// Target 's'. Answers a fetch's request. The input is:
//   VALUE      the publication
//   VALUE      the selection, which is encoded as a request
//   the rest   raw bytes to append to that request; after the selection "-", the whole request
inline void fuzz_selection(Input in) {
  const Value publication = in.value();
  if (publication.payload.manifest.nodes.empty()) return;
  const std::string request = request_of(in.value()).append(in.rest());
  Payload part;
  try {
    part = apply_request(publication.payload, request, request.size() % 2);
  } catch (const Error&) {
    return;
  }
  for (const Region& region : part.regions) {
    const auto [low, high] = region.view.bounds();
    auto contains_region = [&](const Value::Memory& memory) {
      return memory.bytes.get() <= region.view.data + low &&
             region.view.data + high <= memory.bytes.get() + memory.size;
    };
    check(region.view.size == 0 || std::ranges::any_of(publication.memory, contains_region),
          "a selection reaches outside the publication");
  }
  IncomingMessage{head_of(part, "", false)};  // throws if the answer is not well-formed
}

}  // namespace tx::test
