#include "protocol/address.h"

#include <algorithm>
#include <charconv>

#include "base/error.h"

namespace tx {
namespace {

constexpr std::string_view kScheme = "tx1://";
constexpr size_t kLongestHost = 255;

std::string hex(uint64_t value, size_t digits) {
  std::string text(digits, '0');
  for (; digits > 0; value >>= 4) text[--digits] = "0123456789abcdef"[value & 15];
  return text;
}

class Parser {
 public:
  Parser(std::string_view text, const char* noun, const char* advice)
      : noun_(noun), advice_(advice) {
    constexpr std::string_view kSpace = " \t\r\n";
    text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
    rest_ = text.substr(0, text.find_last_not_of(kSpace) + 1);
  }

  void check(bool valid, const char* problem) const {
    if (!valid)
      throw Error(ErrorCode::kBadValue, "This is not ", noun_, ": ", problem, ". ", advice_);
  }

  bool at_end() const { return rest_.empty(); }
  bool has_scheme() const { return rest_.find("://") != std::string_view::npos; }

  bool skip(std::string_view expected) {
    if (!rest_.starts_with(expected)) return false;
    rest_.remove_prefix(expected.size());
    return true;
  }

  uint64_t hex_number(size_t digits, const char* problem) {
    check(rest_.size() >= digits, problem);
    return number<uint64_t>(digits, 16, problem);
  }

  void location(Address& address) {
    bool bracketed = skip("[");
    address.host = rest_.substr(0, rest_.find(bracketed ? ']' : ':'));
    rest_.remove_prefix(address.host.size());
    check(skip(bracketed ? "]:" : ":"), "it has no port");
    check(!address.host.empty() && address.host.size() <= kLongestHost &&
              std::all_of(address.host.begin(), address.host.end(), fits_host),
          "its host is malformed");
    size_t digits = std::min(rest_.find('/'), rest_.size());
    address.port = number<uint16_t>(digits, 10, "its port is not a number up to 65535");
  }

  Address full_address() {
    Address address;
    check(skip(kScheme), rest_.starts_with("tx") && has_scheme()
                             ? "it comes from another version of tensorxfer"
                             : "it does not start with tx1://");
    check(!rest_.starts_with("***"), "it is a repr, which hides the secret");
    for (uint64_t& half : address.secret) half = hex_number(16, "its secret is damaged");
    check(skip("@"), "its secret is damaged");
    location(address);
    check(skip("/"), "it is cut short");
    address.id.network = hex_number(8, "its id is damaged");
    address.id.random = hex_number(16, "its id is damaged");
    check(bool(address.id), "its id is damaged");
    return address;
  }

 private:
  static bool fits_host(char c) {
    return (c >= '0' && c <= '9') || ((c | 32) >= 'a' && (c | 32) <= 'z') ||
           std::string_view(".-_:%").find(c) != std::string_view::npos;
  }

  template <class T>
  T number(size_t digits, int base, const char* problem) {
    T value = 0;
    auto [end, status] = std::from_chars(rest_.data(), rest_.data() + digits, value, base);
    check(status == std::errc() && end == rest_.data() + digits, problem);
    rest_.remove_prefix(digits);
    return value;
  }

  std::string_view rest_;
  const char* noun_;
  const char* advice_;
};

}  // namespace

std::string EndpointId::text() const { return hex(network, 8) + hex(random, 16); }

Address Address::parse(std::string_view text) {
  Parser parser(text, "an address",
                "Pass the peer's Endpoint.address, or \"host:port\" if both share a token.");
  Address address;
  if (parser.has_scheme()) {
    address = parser.full_address();
    parser.check(!parser.skip("/"), "it looks like a ticket");
  } else {
    parser.location(address);
  }
  parser.check(parser.at_end(), "there is more text after its end");
  return address;
}

std::string Address::location() const {
  return host.find(':') == std::string::npos ? concat(host, ":", std::to_string(port))
                                             : concat("[", host, "]:", std::to_string(port));
}

std::string Address::text() const {
  if (!id) return location();
  return concat(kScheme, hex(secret[0], 16), hex(secret[1], 16), "@", location(), "/", id.text());
}

std::string Address::redacted() const {
  return id ? concat(kScheme, "***@", location(), "/", id.text()) : location();
}

Ticket Ticket::parse(std::string_view text) {
  Parser parser(text, "a ticket", "Pass what Endpoint.publish returned, or its str().");
  Ticket ticket{parser.full_address()};
  parser.check(parser.skip("/"), "it looks like an address");
  ticket.publication = parser.hex_number(16, "it is cut short");
  parser.check(parser.at_end(), "there is more text after its end");
  return ticket;
}

std::string Ticket::text() const { return concat(owner.text(), "/", hex(publication, 16)); }

}  // namespace tx
