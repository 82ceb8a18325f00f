// Sets environment variables for a while, for libraries that take some settings in no other way.
//
// setenv() and unsetenv() change the environment's array in place, which can crash a thread that is
// in getenv(). This class points `environ` at another array instead, and never frees or changes an
// array. Used under the GIL, which also guards Python's own calls of setenv().
#pragma once

#include <map>
#include <string>
#include <vector>

namespace tx {

class TemporaryEnvironment {
 public:
  // Variables that are set already keep their values.
  explicit TemporaryEnvironment(const std::map<std::string, std::string>& defaults);
  TemporaryEnvironment(const TemporaryEnvironment&) = delete;
  ~TemporaryEnvironment() { restore(); }

  // Removes the variables that the constructor added.
  void restore();

 private:
  std::vector<char*> added_;
};

}  // namespace tx
