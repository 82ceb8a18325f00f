// From a delivered Message to a Python value.
#pragma once

#include "protocol/incoming_message.h"
#include "python/flatten.h"

namespace tx {

// `holds` are those of `into`, if there was one.
nb::object rebuild(const IncomingMessage& message, const References& references);
// For a message whose manifest was that of `into`.
nb::object rebuild(const Manifest& into, const References& references);

}  // namespace tx
