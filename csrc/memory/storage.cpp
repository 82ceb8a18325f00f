#include "memory/storage.h"

#include <pthread.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "base/fd.h"

namespace tx {
namespace {

struct Entry {
  size_t guards = 0, hooks = 0;
  size_t size = 0;
  std::function<void(uintptr_t)> on_freed;
  SizedDeleter deleter = nullptr;  // set once the memory has been freed
  size_t frees = 0;                // the slices of one storage share a context, and each frees it
};

struct Table {
  Deleters deleters;
  std::mutex mutex;
  std::unordered_map<void*, Entry> entries;
};

// Never destroyed: tensors may be freed at any point of the process's exit.
Table& table = *std::make_unique<Table>().release();

void forget_hooks_in_child() {
  for (auto& [memory, entry] : table.entries) {
    entry.hooks = 0;
    std::construct_at(&entry.on_freed);  // the old one refers to threads that are gone
  }
  std::erase_if(table.entries, [](const auto& item) { return item.second.guards == 0; });
  table.mutex.unlock();
}

// Returns false if the memory has no guard or hook, in which case the caller frees it.
bool defer_free(void* memory, size_t size, SizedDeleter deleter) {
  std::lock_guard lock(table.mutex);
  const auto found = table.entries.find(memory);
  if (found == table.entries.end()) return false;
  Entry& entry = found->second;
  entry.size = size;
  entry.deleter = deleter;
  ++entry.frees;
  if (entry.hooks > 0) entry.on_freed(reinterpret_cast<uintptr_t>(memory));
  return true;
}

// The two replacement deleters are never removed: restoring the original could race with a resize.
void free_plain(void* memory) {
  free_when_unused(memory, 0, [](void* memory, size_t) { table.deleters.plain(memory); });
}

template <size_t kKind>
void free_borrowed(void* context) {
  auto free_later = [](void* context, size_t) {
    table.deleters.call_with_gil(table.deleters.borrowed[kKind], context);
  };
  if (!defer_free(context, 0, free_later)) table.deleters.borrowed[kKind](context);
}

void drop_reference(void* memory, size_t Entry::* count) {
  std::unique_lock lock(table.mutex);
  auto found = table.entries.find(memory);
  --(found->second.*count);
  if (found->second.guards + found->second.hooks > 0) return;
  const Entry entry = std::move(found->second);
  table.entries.erase(found);
  lock.unlock();
  for (size_t left = entry.frees; left > 0; --left) entry.deleter(memory, entry.size);
}

[[maybe_unused]] const int fork_hooks =
    pthread_atfork([] { table.mutex.lock(); }, [] { table.mutex.unlock(); }, forget_hooks_in_child);

}  // namespace

void StorageFields::hook() const {
  Deleter found = std::atomic_ref(*deleter).load();
  const Deleter hook = found == table.deleters.plain         ? free_plain
                       : found == table.deleters.borrowed[0] ? free_borrowed<0>
                       : found == table.deleters.borrowed[1] ? free_borrowed<1>
                                                             : nullptr;
  if (found && hook) std::atomic_ref(*deleter).compare_exchange_strong(found, hook);
}

bool StorageFields::is_hookable() const { return std::atomic_ref(*deleter).load() == free_plain; }

void set_deleters(const Deleters& deleters) { table.deleters = deleters; }

void free_when_unused(void* memory, size_t size, SizedDeleter deleter) {
  if (!defer_free(memory, size, deleter)) deleter(memory, size);
}

FreeGuard::FreeGuard(const StorageFields& storage)
    : context_(__atomic_load_n(storage.context, __ATOMIC_ACQUIRE)) {
  std::lock_guard lock(table.mutex);
  ++table.entries[context_].guards;
  storage.hook();
}

FreeGuard::~FreeGuard() { drop_reference(context_, &Entry::guards); }

GlobalFreeGuard::GlobalFreeGuard() : lock_(table.mutex) {}

FreeHook::FreeHook(uintptr_t memory, size_t size, std::function<void(uintptr_t)> on_freed)
    : memory_(reinterpret_cast<void*>(memory)), generation_(fork_generation()) {
  std::lock_guard lock(table.mutex);
  Entry& entry = table.entries[memory_];
  ++entry.hooks;
  entry.on_freed.swap(on_freed);
  entry.deleter ? entry.on_freed(memory) : void(entry.size = size);
}

FreeHook::~FreeHook() {
  if (generation_ == fork_generation()) drop_reference(memory_, &Entry::hooks);
}

size_t FreeHook::size_of(void* memory) {
  std::lock_guard lock(table.mutex);
  auto found = table.entries.find(memory);
  return found != table.entries.end() && found->second.hooks > 0 ? found->second.size : 0;
}

}  // namespace tx
