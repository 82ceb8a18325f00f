// Converts the tags and addresses that calls take and return.
//
// Used under the GIL.
#pragma once

#include <string>
#include <vector>

#include "python/interpreter.h"

namespace tx {

// Encodes a tag as its literal, so that the int 1 and the str "1" differ. Only a receive may have
// ANY_TAG.
std::string encode_tag(nb::handle tag, bool is_receive);
nb::object decode_tag(std::string_view text);

// The result is valid for as long as `address` is alive.
std::string_view address_in(nb::handle address);
// Returns a receive's `source` as None, one address, or a tuple of two or more.
nb::object sources_in(nb::handle source);

// These make a tensorxfer.Address and a tensorxfer.Message. Neither runs Python code after its
// first use, so no signal handler can interrupt them.
nb::object make_address(std::string_view text);
nb::object make_message(nb::object value, nb::object peer, nb::object tag);

}  // namespace tx
