// The one exception of the native core. Each Fault becomes one Python exception class.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>
#include <utility>

namespace tx {

// These numbers travel on the wire: append, never reorder.
enum class ErrorCode : uint8_t {
  kOther = 1,
  kTimeout,
  kPeerLost,
  kMismatch,
  kTicketExpired,
  kCancelled,
  kClosed,
  kUnauthorized,
  kLimitExceeded,
  kBackendUnavailable,
  kBadValue,
  kBadType,
};

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

class Error : public std::runtime_error {
 public:
  template <class... Parts>
  explicit Error(ErrorCode code, const Parts&... parts)
      : std::runtime_error(concat(parts...)), code_(code) {}

  ErrorCode code() const { return code_; }

 private:
  ErrorCode code_;
};

// "Lost PEER: CAUSE." The causes that come up from below are clauses, or whole sentences.
inline Error about(std::string_view what, std::string_view whom, const Error& cause) {
  std::string_view text = cause.what();
  return Error(cause.code(), what, " ", whom, ": ", text, text.ends_with('.') ? "" : ".");
}

[[noreturn, gnu::cold, gnu::noinline]] inline void reject_as_malformed(const char* what) {
  throw Error(ErrorCode::kPeerLost, "it sent malformed data (", what, ")");
}

// Rejects what a peer sent. The connection that it came on ends; nothing else does.
inline void require(bool well_formed, const char* what) {
  if (!well_formed) reject_as_malformed(what);
}

}  // namespace tx
