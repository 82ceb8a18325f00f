// The frames of the protocol. There is one exchange, for messages and fetches alike:
//
//     owner                               receiver
//       |<------------ Fetch -------------|  only for a publication
//       |------------- Head ------------->|  the manifest and the inline tensors; if that is all,
//       |                                 |  it ends here. The other tensors are now on offer.
//       |                                 |  The receiver copies directly what it can, and
//       |<------------ Pull --------------|  asks for the rest, which may be nothing
//       |------------- Data ------------->|
//       |------------- Commit ----------->|  the memory was the offer's until after the last read
//       |<------------ Ack ---------------|
//
// Before Commit the owner may Withdraw, and only then give the memory back. Before Ack the receiver
// may Pause, to pull again later under a new attempt number, or Decline for good. While a long
// offer is moving it reports its Progress, which the owner could not otherwise see.
//
// Over TCP, large Data is lent: the kernel reads the owner's pages as late as the receiver reads
// the bytes. So the owner cannot commit when it has written them. As after a direct copy, the
// receiver pulls again, for nothing, once it has them all. To win that round trip back a Head may
// be eager, with its Data right behind it; if no receive is waiting, the answer is Pause and the
// bytes are discarded.
//
// A transport may take the direct copy's place: for all of an offer on a link to which a backend is
// preferred, and on any link for the tensors that are on a GPU at either end. protocol/chunks.h has
// the frames for that.
//
// A receiver always reads its link, so no frame waits for the application. What limits a sender is
// credit: a Head uses some, and Credit returns it while the receiver is within its budget. A sender
// that has none says it is Starved; the receiver then Wants each tag that has a receive waiting,
// and the next message with that tag goes without credit. A Want stands until then.
#pragma once

#include <cstdint>

#include "base/bytes.h"

namespace tx {

constexpr uint16_t kProtocolVersion = 4;

enum class FrameType : uint16_t {
  // Type      id        arg          body
  kHead,      // offer   link epoch   a fragment of the head
  kData,      // offer   attempt      the next bytes of the pulled tensors
  kCommit,    // offer   attempt
  kWithdraw,  // offer   Withdrawal   if a selection does not fit, why
  kStarved,   //
  kFetch,     // offer   publication  proof of the ticket's key, and a request: see selection.h
  kPull,      // offer   attempt      a bit for each tensor
  kAck,       // offer                what each backend carried
  kPause,     // offer
  kDecline,   // offer   Fault or 0   if a backend failed, why
  kCredit,    // renew   bytes        (if `renew` is 1, every earlier Want is void)
  kWant,      //                      a tag
  kProgress,  // offer   bytes        (of the offered tensors, that have arrived)
  kBye,       //                      why, unless the endpoint closes

  // To the exporter, from a reader. The bodies are in protocol/chunks.h.
  // Type      id          arg      body
  kQuery,      // query
  kOpen,       // connection           OpenRequest
  kClose,      // connection
  kLease,      // offer       lease    LeaseRequest
  kPush,       // offer       lease    PushRequest
  kChunkDone,  // offer       lease
  kRelease,    // offer       lease    any byte, if Released is wanted
  kUseLink,    //                      (no backend will carry host tensors)

  // To the importer, from an owner.
  kProfile,   // query                Profile
  kOpened,    // connection           OpenAnswer
  kFailed,    // connection           why
  kKey,       // connection  serial   the key
  kRevoke,    // connection  serial
  kChunk,     // offer       lease    ChunkHeader and descriptors
  kLaunched,  // offer       lease
  kReleased,  // offer       lease    why its bytes are void, if they are
};

// The flags of a frame.
constexpr uint16_t kMore = 1;       // Head, Fetch: another fragment follows
constexpr uint16_t kEager = 2;      // Head: Data follows at once, as attempt 0
constexpr uint16_t kZeroCopy = 4;   // Data: after the last, Pull again
constexpr uint16_t kPushed = 8;     // Data: it is no offer's, and its id is a batch's number
constexpr uint16_t kBlocking = 16;  // Head: its sender is blocked until it has been taken

struct Frame {
  FrameType type;
  uint16_t flags = 0;
  uint32_t size = 0;  // of the body
  uint64_t id = 0;
  uint64_t arg = 0;
};

enum class Withdrawal : uint64_t {
  kCancelled,
  kReleased,
  kWrongKey,
  kMoved,
  kOverloaded,
  kBadSelection,
  kClosed
};

// The longest that a control frame waits behind another frame is this many bytes.
constexpr size_t kMaxBody = 1 * MiB;
constexpr size_t kMaxHead = 512 * MiB;
constexpr size_t kMaxTag = 4 * KiB;
constexpr size_t kMaxRequest = 64 * MiB;  // a Fetch, with all its fragments

// A head is a tag, a manifest, one of these words for each tensor, and then the inline bytes.
// Any other word is the address at which the tensor can be read directly.
constexpr uint64_t kLocationOffered = 0, kLocationInline = 1;
// Pinned host memory that a stream may still be writing. Only a lease can wait for that.
constexpr uint64_t kLocationFenced = 2;

// What a queued message costs its receiver, bookkeeping included.
constexpr size_t cost_of_head(size_t size) { return size + 1 * KiB; }

}  // namespace tx
