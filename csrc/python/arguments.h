// Converts the tags, addresses and indices that calls take and return.
//
// Used under the GIL.
#pragma once

#include <string>
#include <vector>

#include "protocol/indexer.h"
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

// Whether the object is a result of tx.at().
bool is_part(nb::handle object);
// Applies the indices of such a result one after the other. Each is a pair of bytes objects: its
// subscripts and its array.
Indexer::Result apply_packed(Indexer& indexer, Indexer::Result whole, size_t itemsize,
                             nb::handle indices);

// These make a tensorxfer.Address and a tensorxfer.Message. Neither runs Python code after its
// first use, so no signal handler can interrupt them.
nb::object make_address(std::string_view text);
nb::object make_message(nb::object value, nb::object peer, nb::object tag);

}  // namespace tx
