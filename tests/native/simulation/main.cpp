// Runs the simulation for a range of seeds. docs/testing.md says how, and what it checks.
#include <sanitizer/common_interface_defs.h>
#include <sys/time.h>

#include <csignal>

#include "simulation/cache_model.h"
#include "simulation/siphash_vectors.h"
#include "simulation/world.h"

namespace {

uint64_t seed;

// A loop inside the core never returns to the judge. This counts the CPU's time, not the clock's.
void arm_watchdog() {
  std::signal(SIGVTALRM, [](int) { tx::test::check(false, "promise 4: a step never returns"); });
  const itimerval once{{}, {30, 0}};
  setitimer(ITIMER_VIRTUAL, &once, nullptr);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) return std::cerr << "usage: simulation FIRST_SEED COUNT\n", 2;
  const uint64_t first = std::stoull(argv[1]), count = std::stoull(argv[2]);
  tx::test::check_siphash();
  __sanitizer_set_death_callback([] {
    std::cerr << "Seed " << seed << " failed. To replay it step by step:\n"
              << "    make simulate SEED=" << seed << " RUNS=1\n";
  });

  tx::test::World::Tally tally;
  for (seed = first; seed < first + count; ++seed) {
    arm_watchdog();
    tx::test::check_cache(seed);
    const tx::pool::CacheUser reuses_blocks;  // so a block's last contents could pass for its next
    tx::test::World(seed, tally, count == 1).run();
  }
  __sanitizer_set_death_callback(nullptr);  // a leak is only found at exit, and is no one seed's
  std::cout << count << " runs kept the promises.\n";
  for (const auto& [outcome, calls] : tally) std::cout << "  " << calls << " " << outcome << '\n';
}
