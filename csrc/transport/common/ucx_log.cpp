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
enum HandlerResult { kStop, kContinue };
using Handler = HandlerResult (*)(const char*, unsigned, const char*, Level, const void*,
                                  const char*, va_list);

constexpr size_t kMostCapturedBytes = 1000;

std::atomic<bool> echoing = false;
thread_local bool capturing = false;
thread_local std::string captured;

HandlerResult capture_line(const char*, unsigned, const char*, Level level, const void*,
                           const char* format, va_list arguments) noexcept {
  if (!capturing || (level != kError && level != kWarning)) return kContinue;
  char line[kMostCapturedBytes];
  std::vsnprintf(line, sizeof line, format, arguments);
  try {
    if (captured.size() < kMostCapturedBytes && captured.find(line) == captured.npos) {
      captured.append(captured.empty() ? "" : "; ").append(line);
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
  if (push && hooked.insert(push).second) reinterpret_cast<void (*)(Handler)>(push)(capture_line);
}

LogCapture::LogCapture() : was_capturing_(std::exchange(capturing, true)) { captured.clear(); }

LogCapture::~LogCapture() { capturing = was_capturing_; }

std::string take_log() { return std::exchange(captured, {}); }

}  // namespace tx::ucx
