// A library that is loaded at run time. It is never closed: UCX hooks munmap, and UCX, NIXL and
// NCCL all have threads that may outlive their last user.
#pragma once

#include <dlfcn.h>

#include "base/error.h"

namespace tx {

// Its methods throw kBackendUnavailable.
class SharedLibrary {
 public:
  // `need` says which version has every function, for the error about one that is missing.
  SharedLibrary(std::string path, std::string need)
      : path_(std::move(path)),
        need_(std::move(need)),
        handle_(dlopen(path_.c_str(), RTLD_NOW | RTLD_LOCAL)) {
    if (!handle_) throw Error(ErrorCode::kBackendUnavailable, dlerror());
  }

  template <class Function>
  Function find(const char* name) const {
    if (void* symbol = dlsym(handle_, name)) return reinterpret_cast<Function>(symbol);
    throw Error(ErrorCode::kBackendUnavailable, path_, " has no ", name, "; ", need_, " has");
  }

 private:
  const std::string path_, need_;
  void* const handle_;
};

}  // namespace tx
