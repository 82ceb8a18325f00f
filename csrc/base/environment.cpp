#include "base/environment.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <list>
#include <memory>
#include <set>
#include <utility>

namespace tx {
namespace {

// Never destroyed, since a thread may still be reading them. Equal strings and arrays are reused,
// so these containers do not grow each time a library is started.
auto& assignments = *std::make_unique<std::set<std::string>>().release();
auto& environments = *std::make_unique<std::list<std::vector<char*>>>().release();

std::vector<char*> current_environment() {
  std::vector<char*> entries;
  for (char** entry = environ; entry && *entry; ++entry) entries.push_back(*entry);
  return entries;
}

void install(std::vector<char*> entries) {
  entries.push_back(nullptr);
  auto known = std::ranges::find(environments, entries);
  if (known == environments.end()) known = environments.insert(known, std::move(entries));
  std::atomic_ref(environ).store(known->data());
}

}  // namespace

TemporaryEnvironment::TemporaryEnvironment(const std::map<std::string, std::string>& defaults) {
  std::vector<char*> entries = current_environment();
  for (const auto& [name, value] : defaults) {
    if (std::getenv(name.c_str())) continue;
    added_.push_back(const_cast<char*>(assignments.insert(name + "=" + value).first->c_str()));
    entries.push_back(added_.back());
  }
  if (!added_.empty()) install(std::move(entries));
}

void TemporaryEnvironment::restore() {
  if (added_.empty()) return;
  std::vector<char*> entries = current_environment();
  for (char* added : std::exchange(added_, {})) std::erase(entries, added);
  install(std::move(entries));
}

}  // namespace tx
