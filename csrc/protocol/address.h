// Parses and formats addresses and tickets.
//
//   address      tx1://SECRET@HOST:PORT/ID
//   ticket       tx1://KEY@HOST:PORT/ID/PUBLICATION
//   short form   HOST:PORT, for endpoints that share a token
//
// Errors here never quote their input, since it may hold a secret. These are plain values, which
// any thread may use.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>

#include "base/secret.h"

namespace tx {

// Identifies one endpoint. An endpoint that is opened later on the same port has another id.
struct EndpointId {
  uint64_t network = 0;  // the same for endpoints that share a loopback interface
  uint64_t random = 0;   // 0 only in an empty id

  explicit operator bool() const { return random != 0; }
  bool operator==(const EndpointId&) const = default;
  std::string text() const;
};

struct Address {
  std::string host;
  uint16_t port = 0;
  EndpointId id;  // empty in the short form
  Secret secret{};

  // Both parsers ignore white space around the text, and throw kBadValue.
  static Address parse(std::string_view text);
  std::string text() const;
  std::string location() const;  // HOST:PORT
  std::string redacted() const;  // without the secret, for logs and errors
};

struct Ticket {
  Address owner;  // its secret is the key to this one publication
  uint64_t publication = 0;

  static Ticket parse(std::string_view text);
  // Tells a ticket from an address, given text that is one of the two. It validates nothing.
  static bool resembles(std::string_view text) { return std::ranges::count(text, '/') > 3; }
  std::string text() const;
};

}  // namespace tx
