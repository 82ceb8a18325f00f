// An endpoint's published values, which all of its links serve. Used under the engine's lock.
#pragma once

#include <unordered_map>

#include "base/secret.h"
#include "protocol/payload.h"

namespace tx {

struct Publications {
  // A ticket's key is derived and not stored, so an expired ticket can be told from a forged one.
  Secret key_of(uint64_t publication) const { return derive(master_key, bytes_of(publication)); }
  // A Fetch or a Write proves that its sender has the key. `salt` is that of its link.
  static Secret proof_of(const Secret& key, const Secret& salt) {
    return derive(key, bytes_of(salt));
  }
  bool accepts(const Secret& proof, uint64_t publication, const Secret& salt) const {
    return same_secret(proof, proof_of(key_of(publication), salt));
  }
  // Returns false if the publication has been released.
  bool raise_watermark(uint64_t publication, uint64_t watermark) {
    const auto found = live.find(publication);
    if (found == live.end()) return false;
    found->second.watermark = std::max(found->second.watermark, watermark);
    return true;
  }
  Withdrawal why_gone() const { return closed ? Withdrawal::kClosed : Withdrawal::kUnpublished; }

  const Secret master_key = random_secret();
  uint64_t last_id = 0;
  bool closed = false;  // the endpoint has closed
  std::unordered_map<uint64_t, Payload> live;
};

// The error for a fetch or a write that its owner has refused or withdrawn. `owner` is its name.
inline Error refusal_of(Withdrawal why, std::string_view owner, std::string_view detail) {
  switch (why) {
    case Withdrawal::kClosed:
      return Error(ErrorCode::kPeerLost, "Lost ", owner, ": it closed its endpoint.");
    case Withdrawal::kBadSelection:
      return Error(ErrorCode::kMismatch, detail);
    case Withdrawal::kWrongKey:
      return Error(ErrorCode::kUnauthorized,
                   "The owner did not issue this ticket, or it is damaged.");
    case Withdrawal::kReadOnly:
      return Error(ErrorCode::kUnauthorized,
                   "This ticket allows only fetches. Its owner has to publish with writable=True.");
    case Withdrawal::kMoved:
      return Error(ErrorCode::kOther,
                   "A published tensor has lost its memory: the owner resized its "
                   "storage. Publish with copy=True to keep a snapshot.");
    case Withdrawal::kOverloaded:
      return Error(ErrorCode::kLimitExceeded,
                   "This endpoint has too many fetches open at the owner. "
                   "Wait for some of them first.");
    default:
      return Error(ErrorCode::kTicketExpired, "The owner has released this ticket.");
  }
}

}  // namespace tx
