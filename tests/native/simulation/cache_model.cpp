// The model is a list of entries, ordered by last use. The memory-safety checks do not depend on
// the model: they look at what the fake registrars have actually registered.
#include "simulation/cache_model.h"

#include <algorithm>
#include <set>

#include "check.h"
#include "memory/host_cache.h"
#include "random.h"

namespace tx::test {
namespace {

// Small numbers, so that ranges often touch, and sizes often just meet a limit.
constexpr size_t kFirstAddress = 100, kAddresses = 60, kLargestBlock = 14, kMostEntries = 4;
constexpr size_t kCacheActions = 200;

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

class CacheModelTest {
 public:
  explicit CacheModelTest(uint64_t seed) : random_(seed), limit_(random_.pick({12, 24, 36, 60})) {
    current_ = this;
    cache_.set_limit(limit_);
  }

  void run() {
    using Action = void (CacheModelTest::*)();
    for (size_t actions = 0; actions < kCacheActions; ++actions) {
      (this->*random_.pick<Action>(
                  {&CacheModelTest::allocate, &CacheModelTest::allocate, &CacheModelTest::acquire,
                   &CacheModelTest::acquire, &CacheModelTest::acquire, &CacheModelTest::release,
                   &CacheModelTest::release, &CacheModelTest::release, &CacheModelTest::free,
                   &CacheModelTest::deliver_frees, &CacheModelTest::inject_faults}))();
      compare();
    }
    while (!uses_.empty()) release();
    for (FakeRegistrar& registrar : registrars_) forget(registrar);
    deliver_frees();
    compare();
    check(entries_.empty(), "cache: an entry outlives its registrars");
    for (const Block& block : blocks_) check(!block.freed, "cache: a deferred free never happens");
  }

 private:
  // An allocation. After it is freed, its addresses stay reserved for as long as it has a free
  // hook.
  struct Block {
    Range range;
    bool hookable, freed = false;
  };

  // The model's copy of a cache entry.
  struct Entry {
    Range range;
    bool hooked;
    size_t users = 0;
    bool freed = false;
    std::set<const FakeRegistrar*> registrars = {};
  };
  using Entries = std::list<Entry>;

  // A registration that the test has acquired and not yet released.
  struct Use {
    FakeRegistrar* registrar;
    Range range;
    RegistrationPtr registration;
    Entries::iterator entry;
  };

  Range part_of(Range range) {
    const uintptr_t start = range.start + (random_.one_in(2) ? 0 : random_.below(range.size()));
    return {start, random_.one_in(2) ? range.end : start + 1 + random_.below(range.end - start)};
  }

  void allocate() {
    const uintptr_t start = kFirstAddress + random_.below(kAddresses);
    const Range range{start, start + 1 + random_.below(kLargestBlock)};
    if (std::ranges::any_of(blocks_, [&](Block& one) { return one.range.overlaps(range); })) return;
    blocks_.push_back({range, !random_.one_in(3)});
  }

  // Frees a random block. Memory with no free hook is kept alive by its users, so it is not freed
  // while in use. A storage with a free hook can be resized, and so freed, at any time.
  void free() {
    if (blocks_.empty()) return;
    Block& block = random_.pick_from(blocks_);
    auto uses_block = [&](const Use& use) { return use.range.within(block.range); };
    if (block.freed || (!block.hookable && std::ranges::any_of(uses_, uses_block))) return;
    block.freed = true;
    if (block.hookable && std::ranges::count(entries_, block.range, &Entry::range)) {
      pending_frees_.insert(block.range.start);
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
    const Block block = random_.pick_from(blocks_);
    if (block.freed) return;
    FakeRegistrar& registrar = random_.pick_from(registrars_);
    const Range window = block.hookable ? block.range : part_of(block.range);
    const Range bytes = part_of(window);

    auto entry =
        std::ranges::find_if(entries_, [&](Entry& one) { return bytes.within(one.range); });
    Coverage coverage;
    if (random_.one_in(2)) {
      coverage = cache_.find(registrar, bytes.start, bytes.size());
      const bool expect_hit =
          entry != entries_.end() && entry->hooked && entry->registrars.contains(&registrar);
      check(bool(coverage.registration) == expect_hit, "cache: find() differs from the model");
      if (!expect_hit) return;
      ++entry->users;
    } else {
      const std::optional<StagingReason> expected =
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

  // Applies acquire() to the model. Returns why the bytes must be staged, or nothing if they get a
  // registration. `entry` is the entry that covers the bytes, or end(); it is set to any new entry.
  std::optional<StagingReason> model_acquire(const FakeRegistrar& registrar, Range window,
                                             bool hookable, Entries::iterator& entry) {
    if (entry == entries_.end()) {
      auto overlaps_window = [&](const Entry& one) { return one.range.overlaps(window); };
      if (std::ranges::any_of(entries_, overlaps_window)) return StagingReason::kOverlap;
      if (!fits(window, true)) return StagingReason::kOverLimit;
      while (!fits(window, false)) {
        const auto oldest = std::ranges::find(entries_, 0u, &Entry::users);
        for (const FakeRegistrar* holder : oldest->registrars) ++evictions_[holder];
        entries_.erase(oldest);
      }
      entry = entries_.insert(entries_.end(), {window, hookable});
    } else if (!entry->hooked &&
               !(entry->range.within(window) && entry->registrars.contains(&registrar))) {
      return StagingReason::kOverlap;
    }
    ++entry->users;
    if (entry->registrars.contains(&registrar)) return ++hits_[&registrar], std::nullopt;
    if (entry->range.overlaps(pinned_)) return model_release(entry), StagingReason::kPartlyPinned;
    ++misses_[&registrar];
    if (registrar.refuses) return model_release(entry), StagingReason::kRefused;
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
    const auto use = std::next(uses_.begin(), random_.below(uses_.size()));
    model_release(use->entry);
    uses_.erase(use);
  }

  void model_release(Entries::iterator entry) {
    --entry->users;
    entries_.splice(entries_.end(), entries_, entry);
    remove_unneeded_entries();
  }

  // The cache learns of a free later, through a call on a registrar's Service. This runs those
  // calls.
  void deliver_frees() {
    for (FakeRegistrar& registrar : registrars_) {
      while (registrar.service->run_one(Time())) continue;
    }
    for (Entry& entry : entries_) entry.freed |= pending_frees_.contains(entry.range.start);
    pending_frees_.clear();
    remove_unneeded_entries();
  }

  // At random, makes a registrar refuse, marks a range as pinned, or has the cache forget a
  // registrar.
  void inject_faults() {
    FakeRegistrar& registrar = random_.pick_from(registrars_);
    registrar.refuses = random_.one_in(6);
    pinned_ = random_.one_in(6) ? part_of({kFirstAddress, kFirstAddress + kAddresses}) : Range{};
    if (random_.one_in(4) && !std::ranges::count(uses_, &registrar, &Use::registrar))
      forget(registrar);
  }

  void forget(FakeRegistrar& registrar) {
    cache_.forget(registrar);
    for (Entry& entry : entries_) entry.registrars.erase(&registrar);
    remove_unneeded_entries();
  }

  void remove_unneeded_entries() {
    std::erase_if(entries_, [](const Entry& entry) {
      return entry.users == 0 && (!entry.hooked || entry.freed || entry.registrars.empty());
    });
  }

  void compare() {
    for (FakeRegistrar& registrar : registrars_) registrar.service->drop_discarded();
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
            "cache: the counters differ from the model");
    }
    size_t bytes = 0;
    for (const Entry& entry : entries_) bytes += entry.range.size();
    check(bytes <= limit_, "cache: the entries exceed the limit");
  }

  static inline CacheModelTest* current_;  // for the deleter, which is a plain function

  Random random_;
  const size_t limit_;
  std::list<Block> blocks_;
  Range pinned_{};  // a range that other code has pinned
  std::array<FakeRegistrar, 2> registrars_;
  HostCache cache_{[this](const Allocation& range) {
                     const bool pinned = pinned_.overlaps({range.start, range.start + range.size});
                     return pinned ? std::optional(StagingReason::kPartlyPinned) : std::nullopt;
                   },
                   kMostEntries};
  std::list<Use> uses_;

  Entries entries_;
  std::set<uintptr_t>
      pending_frees_;  // the starts of freed blocks that the cache still has entries for
  std::map<const FakeRegistrar*, uint64_t> hits_, misses_, evictions_;
};

}  // namespace

void check_cache(uint64_t seed) { CacheModelTest(seed).run(); }

}  // namespace tx::test
