// Loads a shared library at run time and looks up its functions.
//
// The library is never closed: UCX hooks munmap, and UCX, NIXL and NCCL all have threads that may
// outlive their last user. Thread-safe.
#pragma once

#include <dlfcn.h>

#include "base/error.h"

namespace tx {

// Its methods throw kBackendUnavailable.
class SharedLibrary {
 public:
  // `required_version` names a version that has every function, for the error about a missing one.
  SharedLibrary(std::string path, std::string required_version)
      : path_(std::move(path)),
        required_version_(std::move(required_version)),
        handle_(dlopen(path_.c_str(), RTLD_NOW | RTLD_LOCAL)) {
    if (!handle_) throw Error(ErrorCode::kBackendUnavailable, dlerror());
  }

  template <class Function>
  Function find(const char* name) const {
    if (void* symbol = dlsym(handle_, name)) return reinterpret_cast<Function>(symbol);
    throw Error(ErrorCode::kBackendUnavailable, path_, " has no ", name, "; ", required_version_,
                " has");
  }

 private:
  const std::string path_, required_version_;
  void* const handle_;
};

}  // namespace tx
