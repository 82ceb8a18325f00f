// Error, the only exception type of the native core. Each ErrorCode becomes one Python exception
// class. Nothing here has shared state.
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

// Its text is the concatenation of `parts`.
class Error : public std::runtime_error {
 public:
  template <class... Parts>
  explicit Error(ErrorCode code, const Parts&... parts)
      : std::runtime_error(concat(parts...)), code_(code) {}

  ErrorCode code() const { return code_; }

 private:
  ErrorCode code_;
};

// Returns the text without its trailing full stops, for use inside another sentence.
inline std::string_view without_full_stop(std::string_view text) {
  return text.substr(0, text.find_last_not_of('.') + 1);
}

// Adds context to an error and keeps its code: "<what> <whom>: <cause>.", as in "Lost PEER: CAUSE."
// The cause may be a clause or a whole sentence, so the full stop is added only if it is missing.
inline Error error_about(std::string_view what, std::string_view whom, const Error& cause) {
  std::string_view text = cause.what();
  return Error(cause.code(), what, " ", whom, ": ", text, text.ends_with('.') ? "" : ".");
}

[[noreturn, gnu::cold, gnu::noinline]] inline void reject_as_malformed(const char* what) {
  throw Error(ErrorCode::kPeerLost, "it sent malformed data (", what, ")");
}

// Validates a peer's input. A failure throws kPeerLost, which ends only the connection that the
// input came on.
inline void require(bool well_formed, const char* what) {
  if (!well_formed) reject_as_malformed(what);
}

}  // namespace tx
