#include "memory/mappings.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cinttypes>
#include <cstdio>
#include <fstream>

#include "base/fd.h"

namespace tx {
namespace {

// A range up to this size is taken to be anonymous if its first page is. That can be wrong, since a
// file's page looks anonymous once it has been written, but for a small range it costs little.
constexpr size_t kLargestCheckedByFirstPage = 2 << 20;

// This takes microseconds, whereas reading /proc/self/maps takes up to a millisecond.
bool is_anonymous_page(uintptr_t address) {
  constexpr uint64_t kPresent = uint64_t(1) << 63, kOfFileOrShared = uint64_t(1) << 61;
  const Fd pages([] { return open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC); });
  uint64_t entry = 0;
  return pread(pages.get(), &entry, sizeof entry, address / getpagesize() * sizeof entry) > 0 &&
         (entry & (kPresent | kOfFileOrShared)) == kPresent;
}

}  // namespace

std::shared_ptr<std::byte> map_pages(size_t size) {
  void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) throw os_error("allocate memory");
  madvise(pages, size, MADV_DONTFORK);
  madvise(pages, size, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(pages), [size, generation = fork_generation()](std::byte* pages) {
            if (generation == fork_generation()) munmap(pages, size);
          }};
}

bool is_private_file_mapping(uintptr_t address, size_t size) {
  if (size <= kLargestCheckedByFirstPage && is_anonymous_page(address)) return false;
  std::ifstream mappings("/proc/self/maps");
  for (std::string line; std::getline(mappings, line);) {
    uintptr_t end;
    char sharing;
    uint64_t inode;
    constexpr const char* kFields = "%*x-%" SCNxPTR " %*3c%c %*s %*s %" SCNu64;
    if (std::sscanf(line.c_str(), kFields, &end, &sharing, &inode) == 3 && address < end) {
      return sharing == 'p' && inode != 0;
    }
  }
  return false;
}

}  // namespace tx
