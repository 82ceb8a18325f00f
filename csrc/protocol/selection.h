// The part of a publication that a fetch asks for. The owner works it out, with no Python.
//
// A request is empty for all of it, kDescribe, or kSelect and then a manifest. That manifest has
// the shape of `select`: dicts and lists, whose leaves are the bytes of some Subscripts.
#pragma once

#include "protocol/payload.h"

namespace tx {

constexpr char kDescribe = 'd', kSelect = 's';

// One item of a basic index, as tensorxfer/selection.py packs it.
struct Subscript {
  enum class Kind : int64_t { kEllipsis, kNewAxis, kInteger, kSlice } kind;
  int64_t start, stop, step;  // an open end is the largest or smallest value
};

// Containers other than lists and tuples become dicts, unless they are selected whole.
// Throws kMismatch for a selection that does not fit the value.
Payload answer(const Payload& publication, std::string_view request);

}  // namespace tx
