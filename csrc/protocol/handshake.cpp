#include "protocol/handshake.h"

#include "protocol/wire.h"

namespace tx {
namespace {

constexpr std::string_view kMagic = "TXFR";
constexpr size_t kLongestMessage = 1 * KiB;
constexpr ErrorCode kAccepted{0};

// Every protocol version starts each message with this, so that any two can detect a mismatch.
struct Prefix {
  std::array<char, kMagic.size()> magic;
  uint16_t version;
  uint16_t size;
};

std::string wrap(ErrorCode status, std::string_view body) {
  std::string message(kMagic);
  Writer(message).put(kProtocolVersion).put(uint16_t(1 + body.size())).put(status);
  return message += body;
}

Secret operator^(const Secret& a, const Secret& b) { return {a[0] ^ b[0], a[1] ^ b[1]}; }

}  // namespace

Handshake Handshake::dial(Introduction self, Hello hello, Secret key) {
  Handshake handshake;
  handshake.dialer_ = true;
  handshake.self_ = std::move(self);
  handshake.hello_ = hello;
  handshake.key_ = key;
  handshake.output_ = wrap(kAccepted, bytes_of(hello));
  return handshake;
}

Handshake Handshake::accept(Introduction self, Admit admit) {
  Handshake handshake;
  handshake.self_ = std::move(self);
  handshake.admit_ = std::move(admit);
  return handshake;
}

std::string Handshake::refusal(const Error& error) {
  return wrap(error.code(), std::string_view(error.what()).substr(0, kLongestMessage - 1));
}

size_t Handshake::bytes_needed() const {
  size_t body = input_.size() < sizeof(Prefix) ? 0 : Reader(input_).get<Prefix>().size;
  return sizeof(Prefix) + body - input_.size();
}

void Handshake::feed(std::string_view bytes) {
  input_ += bytes;
  if (!input_.starts_with(kMagic) && !kMagic.starts_with(input_)) {
    throw Error(ErrorCode::kPeerLost, "it is not a tensorxfer endpoint");
  }
  if (input_.size() < sizeof(Prefix)) return;
  Prefix prefix = Reader(input_).get<Prefix>();
  if (prefix.version != kProtocolVersion) {
    throw Error(ErrorCode::kOther, "the two sides speak protocol versions ", prefix.version,
                " and ", kProtocolVersion, "; install the same tensorxfer on both");
  }
  require(prefix.size <= kLongestMessage, "a greeting is too long");
  if (bytes_needed() > 0) return;
  std::string message = std::exchange(input_, {});
  on_message(Reader(std::string_view(message).substr(sizeof prefix)));
}

void Handshake::on_message(Reader in) {
  if (ErrorCode status = in.get<ErrorCode>(); status != kAccepted) {
    require(status <= ErrorCode::kBackendUnavailable, "an unknown refusal");
    throw Error(status, in.rest());
  }
  if (challenge_) {
    check_introduction(in);
    if (!dialer_) introduce();
  } else if (dialer_) {
    challenge_ = in.get<Secret>();
    introduce();
  } else {
    hello_ = in.get<Hello>();
    require(hello_.purpose <= Purpose::kData, "an unknown purpose");
    key_ = admit_(hello_);
    challenge_ = random_secret();
    output_ = wrap(kAccepted, bytes_of(*challenge_));
  }
}

Secret Handshake::sign(std::string_view label) const {
  return derive(key_, concat(bytes_of(hello_), bytes_of(*challenge_), label));
}

void Handshake::introduce() {
  // The receiver of a message learns its sender's whole address, so that it can answer.
  Address shown = self_.address;
  bool tell = dialer_ && hello_.purpose == Purpose::kMessages;
  shown.secret = tell ? shown.secret ^ sign("mask") : Secret{};
  std::string text = shown.text(), body;
  Writer(body)
      .put(sign(concat(dialer_ ? "dialer " : "acceptor ", text)))
      .text(text)
      .put(self_.probe)
      .put(uint8_t(self_.prefers_backend))
      .put(self_.closed_port);
  output_ = wrap(kAccepted, body);
}

void Handshake::check_introduction(Reader& in) {
  Secret proof = in.get<Secret>();
  std::string_view text = in.text();
  if (!same_secret(proof, sign(concat(dialer_ ? "acceptor " : "dialer ", text)))) {
    throw Error(ErrorCode::kUnauthorized,
                hello_.purpose == Purpose::kFetch ? "it did not issue this ticket"
                : hello_.wanted ? "the secret in the address is wrong"
                                : "\"host:port\" works only between endpoints with the same token");
  }
  Introduction peer{Address::parse(text), in.get<Probe>(), in.get<uint8_t>() != 0,
                    in.get<uint16_t>()};
  require(bool(peer.address.id), "an introduction has no id");
  peer.address.secret = dialer_ ? key_ : peer.address.secret ^ sign("mask");
  peer_ = std::move(peer);
}

}  // namespace tx
