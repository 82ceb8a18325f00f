// The frames of the protocol. There is one exchange, for messages and fetches alike:
//
//     owner                               receiver
//       |<------------ Fetch -------------|  only for a publication
//       |------------- Head ------------->|  the manifest and the inline tensors; if that is all,
//       |                                 |  it ends here. The other tensors are now on offer.
//       |                                 |  The receiver copies directly what it can, and
//       |<------------ Pull --------------|  asks for the rest, which may be nothing
//       |------------- Data ------------->|
//       |------------- Commit ----------->|  the offer stood until after the last byte was read
//       |<------------ Ack ---------------|
//
// Before Commit the owner may Withdraw the offer, and only then may the memory change. Before Ack
// the receiver may Pause, to pull again later under a new attempt number, or Decline for good.
// While a long offer is moving, the receiver reports its Progress, which the owner cannot see.
//
// Over TCP, large Data is sent zero-copy: the kernel reads the owner's pages as late as the
// receiver reads the socket. So the owner cannot commit when it has written the Data. The receiver
// sends a second, empty Pull once it has every byte. To save that round trip a Head may be eager,
// with its Data right behind it; if no receive is waiting, the answer is Pause and the bytes are
// discarded.
//
// Large Data may also travel beside the link, on data connections (see data_connections.h).
//
// A transport may take the direct copy's place: for all of an offer if a backend is preferred to
// the link, and on any link for the tensors that are on a GPU at either end. chunks.h has the
// frames for that.
//
// A receiver always reads its link, so no frame waits for the application. Senders are limited by
// credit: a Head uses some, and Credit returns it while the receiver is within its budget. A sender
// that has none says that it is Starved. The receiver then sends a Want for each tag that has a
// receive waiting, and the next message with that tag goes without credit. For kAnyTag that is the
// oldest message that fits it.
#pragma once

#include <cstdint>

#include "base/bytes.h"

namespace tx {

constexpr uint16_t kProtocolVersion = 7;

enum class FrameType : uint16_t {
  // Type      id        arg          body
  kHead,      // offer   link epoch   a fragment of the head
  kData,      // offer   attempt      some bytes of the pulled tensors
  kCommit,    // offer   attempt
  kWithdraw,  // offer   Withdrawal   if a selection does not fit, why
  kStarved,   //
  kFetch,     // offer   publication  proof of the ticket's key, and a request: see selection.h
  kPull,      // offer   attempt      a bit for each tensor
  kAck,       // offer                what each transport carried
  kPause,     // offer   0 or kProgressStartsAnew
  kDecline,   // offer   code or 0    if a backend failed, why
  kCredit,    // renew   bytes        (if `renew` is 1, every earlier Want is void)
  kWant,      //                      a tag
  kProgress,  // offer   bytes        (of the offered tensors, that have arrived)
  kBye,       //                      why, unless the endpoint closes

  // From a reader to the owner, for transports. The bodies are in chunks.h.
  kQuery,      // query
  kOpen,       // connection           OpenRequest
  kClose,      // connection
  kLease,      // offer       lease    LeaseRequest
  kPush,       // offer       lease    PushRequest
  kChunkDone,  // offer       lease
  kRelease,    // offer       lease    any byte, if Released is wanted
  kUseLink,    //                      (no backend will carry host tensors)

  // From the owner to a reader.
  kProfile,   // query                Profile
  kOpened,    // connection           OpenAnswer
  kFailed,    // connection           why
  kKey,       // connection  serial   the key
  kRevoke,    // connection  serial
  kChunk,     // offer       lease    ChunkHeader and descriptors
  kLaunched,  // offer       lease
  kReleased,  // offer       lease    why its bytes are void, if they are

  // From a receiver to the owner.
  kUnmapped,  //   (a segment could not be mapped, so each is to be passed again)

  // For writes: see writes.h.
  kWrite,    // offer  publication  WriteHeader, and a request
  kWritten,  // offer  code or 0    if it has failed, why
  kRefused,  // offer  Withdrawal   if a selection does not fit, why

  // For data connections: see data_connections.h.
  kDialData,    //             count
  kDataClosed,  // connection  bytes written  why
};

constexpr FrameType kLastFrameType = FrameType::kDataClosed;

// The flags of a frame.
constexpr uint16_t kMore = 1;       // Head, Fetch, Write: another fragment follows
constexpr uint16_t kEager = 2;      // Head: Data follows at once, as attempt 0
constexpr uint16_t kZeroCopy = 4;   // Data: after the last, Pull again
constexpr uint16_t kPushed = 8;     // Data: it is a pushed batch, whose number is the frame's id
constexpr uint16_t kBlocking = 16;  // Head: its sender is blocked until the message is received

// What the receiver reads after this Pause counts as progress. It has read some tensors only to
// compare them (see tie_check.h), or has lost bytes with a data connection.
constexpr uint64_t kProgressStartsAnew = 1;

struct Frame {
  FrameType type;
  uint16_t flags = 0;
  uint32_t size = 0;  // of the body
  uint64_t id = 0;
  uint64_t arg = 0;
  uint64_t offset = 0;  // of the body, within the pulled bytes or within the head
};

// Why an offer is withdrawn, or a fetch or a write is refused.
enum class Withdrawal : uint64_t {
  kCancelled,
  kUnpublished,
  kWrongKey,
  kMoved,
  kOverloaded,
  kBadSelection,
  kClosed,
  kReadOnly,
};

// This bounds how long a control frame can wait behind another frame.
constexpr size_t kMaxBody = 1 * MiB;
constexpr size_t kMaxHead = 512 * MiB;
constexpr size_t kMaxTag = 4 * KiB;
constexpr size_t kMaxRequest = 64 * MiB;  // a Fetch or a Write, with all its fragments
// A write needs no credit. Instead a link has at most this many that have begun and not ended.
constexpr size_t kWriteWindow = 64;

// A tag is its Python literal: `7` or `"name"`. A receive or a Want may have kAnyTag instead, which
// stands for every tag except the library's own.
constexpr std::string_view kAnyTag = "*";
// Comparing the strings would call memcmp, several times for each message.
constexpr bool is_any_tag(std::string_view tag) { return tag.size() == 1 && tag[0] == kAnyTag[0]; }
constexpr bool fits_any_tag(std::string_view tag) { return !tag.starts_with("\"tensorxfer."); }
// The messages of Publisher and Subscriber are best-effort: closing neither waits for them nor
// reports their loss.
constexpr bool is_best_effort(std::string_view tag) {
  return tag.starts_with("\"tensorxfer.weights");
}
inline std::string describe_tag(std::string_view tag) {
  return is_any_tag(tag) ? "any tag" : concat("tag ", tag);
}

// A head answers the Want for its tag, and that for any tag. Both sides then drop them.
template <class Tags>
void remove_answered_wants(Tags& wanted, std::string_view tag) {
  if (wanted.empty()) return;
  for (std::string_view answered : {tag, fits_any_tag(tag) ? kAnyTag : tag}) {
    if (const auto found = wanted.find(answered); found != wanted.end()) wanted.erase(found);
  }
}

// A head is a tag, a manifest, a location for each tensor, the inline bytes, and perhaps
// sources (see sources.h). A location is one of these three words, or else the address at which the
// direct copy can read the tensor.
constexpr uint64_t kLocationOffered = 0, kLocationInline = 1;
// Pinned host memory that a stream may still be writing. It needs a lease, which waits for that.
constexpr uint64_t kLocationFenced = 2;

// The credit that a head uses: what it costs its receiver to queue, with the bookkeeping.
constexpr size_t cost_of_head(size_t size) { return size + 1 * KiB; }

}  // namespace tx
