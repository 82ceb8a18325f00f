// The assertion that the fuzzer and the simulation use.
#pragma once

#include <cstdlib>
#include <iostream>

namespace tx::test {

// Prints the message and aborts, unless the condition is true.
template <class... Parts>
void check(bool condition, const Parts&... message) {
  if (condition) return;
  ((std::cerr << "FAILED: ") << ... << message) << std::endl;
  std::abort();
}

}  // namespace tx::test
