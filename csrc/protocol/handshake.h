// The handshake that opens a link: both sides prove that they know a key, without sending it.
//
//     dialer                                          acceptor
//       |-- Hello: purpose, wanted endpoint, a nonce -->|
//       |<-- a nonce -----------------------------------|
//       |-- proof of the key, introduction ------------>|
//       |<-- proof of the key, introduction ------------|   over shm, with the ring's memory
//
// The key is the acceptor's secret, a ticket's key or a link's data_key(). The acceptor sends its
// proof last, so an unauthenticated peer gets nothing against which to test guesses of the key. In
// place of either answer the acceptor may send a refusal, with a reason.
//
// No I/O: the caller moves the bytes. A Handshake is used by one thread at a time.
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
  kData,      // a data connection of a link
};

class Handshake {
 public:
  struct Hello {
    Purpose purpose;
    EndpointId wanted;  // if empty, any endpoint will do
    uint64_t number;    // the publication for kFetch, and the link for kData
    Secret nonce;
  };

  // What each side tells the other about itself.
  struct Introduction {
    Address address;           // its secret is sent only by a dialer, and only for kMessages
    Probe probe;               // over shm, a word of memory on which to test the direct copy
    bool prefers_backend;      // whether it prefers a backend to this link's route
    uint16_t closed_port = 0;  // for a PartitionDetector
  };

  // Returns the key that the sender of this Hello must prove, or throws an Error to refuse it.
  using Admit = std::function<Secret(const Hello&)>;

  static Handshake dial(Introduction self, Hello hello, Secret key);
  static Handshake accept(Introduction self, Admit admit);
  // Returns the message with which to refuse a peer.
  static std::string refusal(const Error& error);

  // How many more bytes complete the peer's next message. The caller must read no more than this,
  // since frames follow the last message.
  size_t bytes_needed() const;
  // Takes bytes from the peer. Throws if either side refuses the other.
  void feed(std::string_view bytes);
  // The bytes to send next. The caller clears them once they are sent.
  std::string& output() { return output_; }

  bool done() const { return peer_.has_value(); }
  const Hello& hello() const { return hello_; }
  // A value that both sides know, and that is different on every connection.
  const Secret& salt() const { return *challenge_; }
  // The key of this link's data connections, which name the link by the first word of its salt.
  Secret data_key() const { return sign("data"); }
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
