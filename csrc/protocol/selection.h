// Computes the part of a publication that a fetch asks for. This runs at the owner, without Python.
//
// A fetch's request is empty for the whole value, or kDescribe, or kSelect followed by a manifest.
// That manifest has the structure of the `select` argument: dicts and lists, in which each leaf is
// a bytes value that holds an array of Subscripts.
//
// apply_request() is a pure function, which any thread may call.
#pragma once

#include "protocol/payload.h"

namespace tx {

constexpr char kDescribe = 'd', kSelect = 's';

// One item of a basic index, as tensorxfer/selection.py packs it.
struct Subscript {
  enum class Kind : int64_t { kEllipsis, kNewAxis, kInteger, kSlice } kind;
  int64_t start, stop, step;  // an open end is the largest or smallest value
};

// Returns the payload for a request that is not empty. Its tensors are views of the publication's
// memory. Containers other than lists and tuples become dicts, unless they are selected whole.
// Throws kMismatch for a selection that does not fit the value.
Payload apply_request(const Payload& publication, std::string_view request);

}  // namespace tx
