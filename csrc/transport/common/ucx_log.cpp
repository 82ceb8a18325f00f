#include "transport/common/ucx_log.h"

#include <dlfcn.h>

#include <atomic>
#include <cstdarg>
#include <cstdio>
#include <set>
#include <utility>

namespace tx::ucx {
namespace {

// From ucs/debug/log_def.h.
enum Level { kFatal, kError, kWarning };
enum Verdict { kStop, kContinue };
using Handler = Verdict (*)(const char*, unsigned, const char*, Level, const void*, const char*,
                            va_list);

constexpr size_t kMostKept = 1000;

std::atomic<bool> echoing = false;
thread_local bool capturing = false;
thread_local std::string kept;

Verdict keep(const char*, unsigned, const char*, Level level, const void*, const char* format,
             va_list arguments) noexcept {
  if (!capturing || (level != kError && level != kWarning)) return kContinue;
  char line[kMostKept];
  std::vsnprintf(line, sizeof line, format, arguments);
  try {
    if (kept.size() < kMostKept && kept.find(line) == kept.npos) {
      kept.append(kept.empty() ? "" : "; ").append(line);
    }
  } catch (const std::bad_alloc&) {
    return kContinue;
  }
  return echoing ? kContinue : kStop;
}

}  // namespace

void hook_log(const std::string& path, bool echo) {
  static std::set<void*> hooked;
  echoing = echo;
  void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  void* push = library ? dlsym(library, "ucs_log_push_handler") : nullptr;
  if (push && hooked.insert(push).second) reinterpret_cast<void (*)(Handler)>(push)(keep);
}

LogCapture::LogCapture() : was_capturing_(std::exchange(capturing, true)) { kept.clear(); }

LogCapture::~LogCapture() { capturing = was_capturing_; }

std::string take_log() { return std::exchange(kept, {}); }

}  // namespace tx::ucx
