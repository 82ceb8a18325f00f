// How a connection proves itself, with no secret on the wire. No I/O.
//
//     dialer                                          acceptor
//       |-- Hello: purpose, whom it wants, a nonce ---->|
//       |<-- a nonce -----------------------------------|
//       |-- proof of the key, introduction ------------>|
//       |<-- proof of the key, introduction ------------|   over shm, with the ring's memory
//
// The key is the acceptor's secret, or a ticket's key. The acceptor proves itself last, so a
// stranger gets nothing to guess against. In place of either answer it may refuse, with a reason.
#pragma once

#include <functional>
#include <optional>
#include <utility>

#include "base/bytes.h"
#include "memory/direct_copy.h"
#include "protocol/address.h"

namespace tx {

enum class Purpose : uint64_t {
  kMessages,
  kFetch,
  kIdentify,  // only to learn which endpoint is at "host:port"
};

class Handshake {
 public:
  struct Hello {
    Purpose purpose;
    EndpointId wanted;  // empty: whichever endpoint is there
    uint64_t publication;
    Secret nonce;
  };

  struct Introduction {
    Address address;           // its secret is told only by a dialer, and only for kMessages
    Probe probe;               // over shm, to try the direct copy on
    bool prefers_backend;      // to this connection's route
    uint16_t closed_port = 0;  // for a PartitionDetector
  };

  // Returns the key that this Hello must prove, or throws the refusal.
  using Admit = std::function<Secret(const Hello&)>;

  static Handshake dial(Introduction self, Hello hello, Secret key);
  static Handshake accept(Introduction self, Admit admit);
  static std::string refusal(const Error& error);

  // How many more bytes make up the peer's next message. Frames follow the last, so read no more.
  size_t wanted() const;
  // Takes bytes from the peer. Throws if it refuses us, or we it.
  void feed(std::string_view bytes);
  // What to send next. Clear it once it is sent.
  std::string& output() { return output_; }

  bool done() const { return peer_.has_value(); }
  const Hello& hello() const { return hello_; }
  // Known to both sides, and different on every connection.
  const Secret& salt() const { return *challenge_; }
  const Introduction& peer() const { return *peer_; }

 private:
  void on_message(Reader in);
  void introduce();
  void check_introduction(Reader& in);
  Secret sign(std::string_view label) const;

  bool dialer_ = false;
  Introduction self_;
  Admit admit_;
  Hello hello_{};
  Secret key_{};
  std::optional<Secret> challenge_;
  std::optional<Introduction> peer_;
  std::string input_, output_;
};

}  // namespace tx
