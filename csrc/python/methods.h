// send, recv and recv_from of tensorxfer.Endpoint, as native methods of that Python class.
//
// A Python frame and a generic dispatch would be a tenth of a small message's round trip. The
// methods' signatures and docstrings are in tensorxfer/endpoint.py. Used under the GIL.
#pragma once

#include "python/interpreter.h"

namespace tx {

// A decorator, which replaces the Python declaration of one of those methods.
nb::object native_method(nb::handle declaration);

// Sets Python's error from a C++ exception of this library. Rethrows any other.
void raise_in_python(const std::exception_ptr& thrown, void* = nullptr);

}  // namespace tx
