// send, recv and recv_from of tensorxfer.Endpoint, as built-in methods of that Python class.
//
// A Python frame and a generic dispatch would be a tenth of a small message's round trip. The
// methods' signatures and docstrings are in tensorxfer/endpoint.py. Used under the GIL.
#pragma once

#include "python/interpreter.h"

namespace tx {

// Returns the method with this name, for instances of `owner`.
nb::object native_method(nb::type_object owner, std::string_view name, std::string_view doc);

// Sets Python's error from a C++ exception of this library. Rethrows any other.
void raise_in_python(const std::exception_ptr& thrown, void* = nullptr);

}  // namespace tx
