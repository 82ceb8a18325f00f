// Rebuilds a Python value from a delivered message. It is the reverse of flatten.h.
//
// Used under the GIL.
#pragma once

#include "protocol/incoming_message.h"
#include "python/flatten.h"

namespace tx {

// Makes a host tensor over a block. `strides` are in bytes, and are empty if it is contiguous.
nb::object wrap(const pool::Block& block, Library library, std::string_view dtype, size_t itemsize,
                std::span<const int64_t> shape, std::span<const int64_t> strides = {});

// `references` are those of `into`, which is empty if there was none. This also completes the
// containers of `into` that are targets.
nb::object rebuild(const IncomingMessage& message, const Manifest& into,
                   const References& references);
// For a message whose manifest was identical to that of `into`, and so was never decoded.
nb::object rebuild(const Manifest& into, const References& references);

}  // namespace tx
