// The model is a list in the order of last use. The rules that keep memory safe do not rest on it:
// they are checked against what the registrars have registered.
#include "simulation/cache_model.h"

#include <algorithm>
#include <set>

#include "dice.h"
#include "memory/host_cache.h"
#include "seams.h"

namespace tx::test {
namespace {

// Small numbers, so that ranges often touch, and sizes often just meet a limit.
constexpr size_t kFirstAddress = 100, kAddresses = 60, kLargestBlock = 14, kMostEntries = 4;
constexpr size_t kCacheMoves = 200;

struct Range {
  uintptr_t start, end;

  size_t size() const { return end - start; }
  bool within(Range outer) const { return outer.start <= start && end <= outer.end; }
  bool overlaps(Range other) const { return start < other.end && other.start < end; }
  auto operator<=>(const Range&) const = default;
};

class FakeRegistrar final : public Registrar {
 public:
  FakeRegistrar() : Registrar(std::make_shared<Service>()) {}

  std::unique_ptr<Registration> register_memory(uintptr_t address, size_t size, int) override {
    if (refuses) throw Error(ErrorCode::kOther, "no more");
    const Range range{address, address + size};
    for (Range other : ranges) check(!range.overlaps(other), "cache: registrations overlap");
    return std::make_unique<Registered>(ranges, range);
  }

  struct Registered final : Registration {
    Registered(std::set<Range>& ranges, Range range) : ranges(ranges), range(range) {
      ranges.insert(range);
    }
    ~Registered() override { ranges.erase(range); }

    std::set<Range>& ranges;
    const Range range;
  };

  std::set<Range> ranges;
  bool refuses = false;
};

class CacheRun {
 public:
  explicit CacheRun(uint64_t seed) : dice_(seed), limit_(dice_.pick({12, 24, 36, 60})) {
    current_ = this;
    cache_.set_limit(limit_);
  }

  void run() {
    using Move = void (CacheRun::*)();
    for (size_t moves = 0; moves < kCacheMoves; ++moves) {
      (this->*dice_.pick<Move>({&CacheRun::allocate, &CacheRun::allocate, &CacheRun::acquire,
                                &CacheRun::acquire, &CacheRun::acquire, &CacheRun::release,
                                &CacheRun::release, &CacheRun::release, &CacheRun::free,
                                &CacheRun::deliver_notices, &CacheRun::disturb}))();
      compare();
    }
    while (!uses_.empty()) release();
    for (FakeRegistrar& registrar : registrars_) forget(registrar);
    deliver_notices();
    compare();
    check(entries_.empty(), "cache: an entry outlives its registrars");
    for (const Block& block : blocks_) check(!block.freed, "cache: a free is put off for good");
  }

 private:
  // An allocation. Once freed, it keeps its addresses only for as long as it has a free hook.
  struct Block {
    Range range;
    bool hookable, freed = false;
  };

  struct Entry {
    Range range;
    bool hooked;
    size_t users = 0;
    bool freed = false;
    std::set<const FakeRegistrar*> registrars = {};
  };
  using Entries = std::list<Entry>;

  struct Use {
    FakeRegistrar* registrar;
    Range range;
    RegistrationPtr registration;
    Entries::iterator entry;
  };

  Range part_of(Range range) {
    const uintptr_t start = range.start + (dice_.one_in(2) ? 0 : dice_.below(range.size()));
    return {start, dice_.one_in(2) ? range.end : start + 1 + dice_.below(range.end - start)};
  }

  void allocate() {
    const uintptr_t start = kFirstAddress + dice_.below(kAddresses);
    const Range range{start, start + 1 + dice_.below(kLargestBlock)};
    if (std::ranges::any_of(blocks_, [&](Block& one) { return one.range.overlaps(range); })) return;
    blocks_.push_back({range, !dice_.one_in(3)});
  }

  // A user of memory with no free hook keeps it alive. A storage with one can be resized.
  void free() {
    if (blocks_.empty()) return;
    Block& block = dice_.among(blocks_);
    auto references = [&](const Use& use) { return use.range.within(block.range); };
    if (block.freed || (!block.hookable && std::ranges::any_of(uses_, references))) return;
    block.freed = true;
    if (block.hookable && std::ranges::count(entries_, block.range, &Entry::range)) {
      notices_.insert(block.range.start);
    }
    free_when_unused(reinterpret_cast<void*>(block.range.start), 0, [](void* memory, size_t) {
      current_->unmap(reinterpret_cast<uintptr_t>(memory));
    });
  }

  void unmap(uintptr_t start) {
    const auto block =
        std::ranges::find_if(blocks_, [&](Block& one) { return one.range.start == start; });
    for (const FakeRegistrar& registrar : registrars_) {
      for (Range range : registrar.ranges) {
        check(!range.overlaps(block->range), "cache: a registration outlives its memory");
      }
    }
    blocks_.erase(block);
  }

  void acquire() {
    if (blocks_.empty()) return;
    const Block block = dice_.among(blocks_);
    if (block.freed) return;
    FakeRegistrar& registrar = dice_.among(registrars_);
    const Range window = block.hookable ? block.range : part_of(block.range);
    const Range bytes = part_of(window);

    auto entry =
        std::ranges::find_if(entries_, [&](Entry& one) { return bytes.within(one.range); });
    Coverage coverage;
    if (dice_.one_in(2)) {
      coverage = cache_.find(registrar, bytes.start, bytes.size());
      const bool lasts =
          entry != entries_.end() && entry->hooked && entry->registrars.contains(&registrar);
      check(bool(coverage.registration) == lasts, "cache: find() differs from the model");
      if (!lasts) return;
      ++entry->users;
    } else {
      const std::optional<Staging> expected =
          model_acquire(registrar, window, block.hookable, entry);
      coverage = cache_.acquire(registrar, bytes.start, bytes.size(),
                                {window.start, window.size(), block.hookable});
      check(coverage.staging == expected, "cache: acquire() differs from the model");
      if (expected) return;
    }
    const Range range = static_cast<const FakeRegistrar::Registered&>(*coverage.registration).range;
    check(bytes.within(range) && range.within(window), "cache: a registration has the wrong range");
    check(coverage.registration->transient == !block.hookable, "cache: a free hook is missing");
    uses_.push_back({&registrar, range, coverage.registration, entry});
  }

  // `entry` is the one that covers the bytes, if any does.
  std::optional<Staging> model_acquire(const FakeRegistrar& registrar, Range window, bool hookable,
                                       Entries::iterator& entry) {
    if (entry == entries_.end()) {
      auto in_the_way = [&](const Entry& one) { return one.range.overlaps(window); };
      if (std::ranges::any_of(entries_, in_the_way)) return Staging::kOverlap;
      if (!fits(window, true)) return Staging::kOverLimit;
      while (!fits(window, false)) {
        const auto oldest = std::ranges::find(entries_, 0u, &Entry::users);
        for (const FakeRegistrar* whose : oldest->registrars) ++evictions_[whose];
        entries_.erase(oldest);
      }
      entry = entries_.insert(entries_.end(), {window, hookable});
    } else if (!entry->hooked &&
               !(entry->range.within(window) && entry->registrars.contains(&registrar))) {
      return Staging::kOverlap;
    }
    ++entry->users;
    if (entry->registrars.contains(&registrar)) return ++hits_[&registrar], std::nullopt;
    if (entry->range.overlaps(pinned_)) return model_release(entry), Staging::kPartlyPinned;
    ++misses_[&registrar];
    if (registrar.refuses) return model_release(entry), Staging::kRefused;
    entry->registrars.insert(&registrar);
    return std::nullopt;
  }

  bool fits(Range range, bool after_evicting) const {
    size_t bytes = range.size(), count = 1;
    for (const Entry& entry : entries_) {
      if (entry.users == 0 && after_evicting) continue;
      bytes += entry.range.size();
      ++count;
    }
    return bytes <= limit_ && count <= kMostEntries;
  }

  void release() {
    if (uses_.empty()) return;
    const auto use = std::next(uses_.begin(), dice_.below(uses_.size()));
    model_release(use->entry);
    uses_.erase(use);
  }

  void model_release(Entries::iterator entry) {
    --entry->users;
    entries_.splice(entries_.end(), entries_, entry);
    tidy();
  }

  // The news of a free reaches the cache late.
  void deliver_notices() {
    for (FakeRegistrar& registrar : registrars_) {
      while (registrar.service->run_one(Time())) continue;
    }
    for (Entry& entry : entries_) entry.freed |= notices_.contains(entry.range.start);
    notices_.clear();
    tidy();
  }

  void disturb() {
    FakeRegistrar& registrar = dice_.among(registrars_);
    registrar.refuses = dice_.one_in(6);
    pinned_ = dice_.one_in(6) ? part_of({kFirstAddress, kFirstAddress + kAddresses}) : Range{};
    if (dice_.one_in(4) && !std::ranges::count(uses_, &registrar, &Use::registrar))
      forget(registrar);
  }

  void forget(FakeRegistrar& registrar) {
    cache_.forget(registrar);
    for (Entry& entry : entries_) entry.registrars.erase(&registrar);
    tidy();
  }

  void tidy() {
    std::erase_if(entries_, [](const Entry& entry) {
      return entry.users == 0 && (!entry.hooked || entry.freed || entry.registrars.empty());
    });
  }

  void compare() {
    for (FakeRegistrar& registrar : registrars_) registrar.service->collect();
    for (const Use& use : uses_) {
      check(use.registrar->ranges.contains(use.range), "cache: a registration in use has ended");
    }
    for (const FakeRegistrar& registrar : registrars_) {
      std::set<Range> expected;
      size_t registered = 0;
      for (const Entry& entry : entries_) {
        if (entry.registrars.contains(&registrar)) expected.insert(entry.range);
      }
      check(registrar.ranges == expected, "cache: the registrations differ from the model");
      for (Range range : expected) registered += range.size();
      const RegistrationCounters& counters = *registrar.counters;
      check(counters.registered_bytes == registered && counters.hits == hits_[&registrar] &&
                counters.misses == misses_[&registrar] &&
                counters.evictions == evictions_[&registrar],
            "cache: its counters differ from the model");
    }
    size_t bytes = 0;
    for (const Entry& entry : entries_) bytes += entry.range.size();
    check(bytes <= limit_, "cache: it is over its limit");
  }

  static inline CacheRun* current_;  // for the deleter, which is a plain function

  Dice dice_;
  const size_t limit_;
  std::list<Block> blocks_;
  Range pinned_{};  // by another party
  std::array<FakeRegistrar, 2> registrars_;
  HostCache cache_{[this](const Allocation& range) {
                     const bool pinned = pinned_.overlaps({range.start, range.start + range.size});
                     return pinned ? std::optional(Staging::kPartlyPinned) : std::nullopt;
                   },
                   kMostEntries};
  std::list<Use> uses_;

  Entries entries_;
  std::set<uintptr_t> notices_;
  std::map<const FakeRegistrar*, uint64_t> hits_, misses_, evictions_;
};

}  // namespace

void check_cache(uint64_t seed) { CacheRun(seed).run(); }

}  // namespace tx::test
