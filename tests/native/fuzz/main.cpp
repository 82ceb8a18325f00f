// The fuzzer's entry points. It is one libFuzzer program, and the first byte of an input chooses
// the target. docs/testing.md says how to run it, and seeds.h how to add a seed.
#include <filesystem>
#include <fstream>

#include "fuzz/seeds.h"

using namespace tx;
using namespace tx::test;

// Given --seeds=FOLDER, writes the seed inputs to that folder before fuzzing starts. libFuzzer
// ignores the option.
extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  for (std::string_view argument : std::span(*argv, *argc)) {
    if (!argument.starts_with("--seeds=")) continue;
    const std::filesystem::path folder = argument.substr(argument.find('=') + 1);
    std::filesystem::create_directories(folder);
    size_t number = 0;
    for (const std::string& seed : seeds())
      std::ofstream(folder / concat("seed-", ++number)) << seed;
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const pool::CacheUser reuses_blocks;
  Input in({reinterpret_cast<const char*>(data), size});
  switch (in.byte()) {
    case 'a':
      return fuzz_text<Address>(in), 0;
    case 't':
      return fuzz_text<Ticket>(in), 0;
    case 'g':
      return fuzz_handshake(in), 0;
    case 'h':
      return fuzz_head(in), 0;
    case 's':
      return fuzz_selection(in), 0;
    case 'f':
      return fuzz_frames(in), 0;
    default:
      return -1;  // tells libFuzzer not to add this input to the corpus
  }
}
