// Computes the part of a publication that a fetch or a write asks for. This runs at the owner,
// without Python.
//
// A request is empty for the whole value, or kDescribe, or kSelect followed by a manifest and the
// index arrays. That manifest has the structure of the `select` argument: dicts and lists, in which
// each leaf is a bytes value that holds an array of Subscripts. The subscripts name their arrays by
// number, so an array that serves many tensors crosses once. A fetch's request may have kAfter and
// a watermark in front, which the Sender takes off.
//
// apply_request() is a pure function, which any thread may call.
#pragma once

#include "protocol/indexer.h"
#include "protocol/payload.h"

namespace tx {

constexpr char kDescribe = 'd', kSelect = 's', kAfter = 'a';

inline std::string request_after(uint64_t watermark) {
  return kAfter + std::string(bytes_of(watermark));
}

// Returns the payload for a request that is not empty. Its tensors are views of the publication's
// memory. Containers other than lists and tuples become dicts, unless they are selected whole.
// Throws kMismatch for a selection that does not fit the value, or cannot be written.
Payload apply_request(const Payload& publication, std::string_view request, bool for_writing);

}  // namespace tx
