// Runs the deterministic simulation for a range of seeds. docs/testing.md says how to run it, and
// what it checks.
#include <sanitizer/common_interface_defs.h>
#include <sys/time.h>

#include <csignal>

#include "simulation/cache_model.h"
#include "simulation/simulator.h"
#include "simulation/siphash_vectors.h"

namespace {

uint64_t seed;

// Fails the run after 30 s, because the Checker would never see an infinite loop inside the core.
// The timer counts CPU time, so a busy machine does not set it off.
void arm_watchdog() {
  std::signal(SIGVTALRM, [](int) { tx::test::check(false, "no hang: a step never returns"); });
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

  tx::test::Simulator::OutcomeCounts outcomes;
  for (seed = first; seed < first + count; ++seed) {
    arm_watchdog();
    tx::test::check_cache(seed);
    // Makes the pool reuse its blocks, so that a result may start out with an earlier one's bytes.
    const tx::pool::CacheUser reuses_blocks;
    tx::test::Simulator(seed, outcomes, count == 1).run();
  }
  // LeakSanitizer reports only at exit, when a leak cannot be attributed to a seed.
  __sanitizer_set_death_callback(nullptr);
  std::cout << count << " runs passed.\n";
  for (const auto& [outcome, calls] : outcomes)
    std::cout << "  " << calls << " " << outcome << '\n';
}
