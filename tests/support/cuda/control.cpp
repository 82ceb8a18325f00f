// The functions with which tests inspect and control the stand-in: see __init__.py. They are not
// counted as driver calls.
#include <chrono>
#include <optional>

#include "streams.h"

namespace stand_in {
namespace {

// A result as lines of text. The text is valid until this thread's next Report.
class Report {
 public:
  Report() { text_.clear(); }
  void add(const std::string& line) { text_ += line + "\n"; }
  void add(const std::string& key, size_t value) { add(key + " " + std::to_string(value)); }
  operator const char*() const { return text_.c_str(); }

 private:
  std::lock_guard<std::mutex> lock_{driver.mutex};
  static inline thread_local std::string text_;
};

}  // namespace

extern "C" {

const char* stand_in_calls() {
  Report report;
  for (const auto& [name, count] : driver.calls) report.add(std::string(name), count);
  return report;
}

const char* stand_in_calls_without_context() {
  Report report;
  for (const auto& [name, count] : driver.calls_without_context)
    report.add(std::string(name), count);
  return report;
}

const char* stand_in_violations() {
  Report report;
  for (const std::string& violation : driver.violations) report.add(violation);
  driver.violations.clear();
  return report;
}

const char* stand_in_pins() {
  Report report;
  for (const auto& [start, pin] : driver.pins) report.add(std::to_string(start), pin.size);
  return report;
}

const char* stand_in_contexts() {
  Report report;
  for (const Context& context : driver.contexts) {
    if (context.id) report.add(std::to_string(context.ordinal));
  }
  return report;
}

const char* stand_in_live() {
  Report report;
  struct {
    size_t count = 0, bytes = 0;
  } allocated, mapped;
  for (const auto& [_, block] : driver.device_memory) {
    if (!block.references) continue;
    auto& total = block.kind == Block::kImported ? mapped : allocated;
    ++total.count;
    total.bytes += block.size;
  }
  report.add("allocations", allocated.count);
  report.add("allocated_bytes", allocated.bytes);
  report.add("mappings", mapped.count);
  report.add("mapped_bytes", mapped.bytes);
  report.add("streams", driver.streams.size());
  report.add("events", driver.events.size());
  // The library keeps one module with the compare kernel in each context, so that one is no leak.
  std::set<const Context*> keeping;
  for (const auto& [_, module] : driver.modules) {
    if (module.has_kernel("tx_compare")) keeping.insert(module.context);
  }
  report.add("modules", driver.modules.size() - keeping.size());
  report.add("pins", driver.pins.size());
  report.add("communicators", driver.communicators);
  return report;
}

void stand_in_refuse(const char* name, int code, int times) {
  std::lock_guard lock(driver.mutex);
  driver.refusals[name] = {code, times};
}

void stand_in_hold(const char* work, bool held) {
  std::lock_guard lock(driver.mutex);
  held ? void(driver.held.emplace(work)) : void(driver.held.erase(work));
}

void stand_in_load_before_launches(bool loads) {
  std::lock_guard lock(driver.mutex);
  driver.loads_before_launches = loads;
}

void stand_in_set_capacity(size_t bytes) {
  std::lock_guard lock(driver.mutex);
  driver.capacity = bytes;
}

void stand_in_reset_pins(size_t exclusive_unit, size_t visible_unit, Context* default_context) {
  std::lock_guard lock(driver.mutex);
  driver.calls.clear();
  std::erase_if(driver.pins, [](auto& entry) { return entry.second.kind == Block::kRegistered; });
  driver.exclusive_unit = exclusive_unit;
  driver.visible_unit = visible_unit;
  driver.default_context = default_context;
}

int stand_in_delay(CUstream stream, double seconds) {
  using Clock = std::chrono::steady_clock;
  auto step = [seconds, start = std::optional<Clock::time_point>()]() mutable {
    if (!start) start = Clock::now();
    return std::chrono::duration<double>(Clock::now() - *start).count() >= seconds;
  };
  std::lock_guard lock(driver.mutex);
  try {
    enqueue(stream_of(stream), {"a delay", step});
    return CUDA_SUCCESS;
  } catch (const Error& error) {
    return error.code;
  }
}

}  // extern "C"
}  // namespace stand_in
