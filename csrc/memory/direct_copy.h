// The direct copy: reading another process's memory with process_vm_readv(2), or from a mapping of
// it if that process shares the memory.
//
// Only the receiver copies. If the sender wrote a part of the bytes, a sender that was stopped and
// later resumed could write into memory that the receiver had already reused. Thread-safe.
#pragma once

#include <sys/types.h>

#include <string>

#include "base/bytes.h"
#include "base/copier.h"
#include "base/secret.h"
#include "memory/region.h"

namespace tx {

// Lets a peer verify this process's id, by reading a random word of this process's memory. The id
// that a Unix socket reports may be wrong: older gVisor reports the caller's own id.
//
// No other process may hold the word. So each connection draws a new word when the peer's process
// already exists and cannot inherit it through a fork, and the peer is told only the digest.
struct Probe {
  static Probe of(const Secret& word);

  uint64_t address = 0;  // of the word
  Secret digest{};
};

// Checks that the probe's word can be read in `process`. Returns "" if so, or else the reason.
std::string probe_direct_copy(pid_t process, const Probe& probe);
// Explains an errno of process_vm_readv to the user.
std::string why_direct_copy_failed(int code);

// The kernel pins the pages of each of the source's runs separately. For shorter runs than this,
// that costs more than having the owner gather them.
constexpr size_t kShortestDirectRun = 8 * KiB;

class DirectCopy final : public Job {
 public:
  struct Read {
    View from;  // in the other process, unless there is a `mapping`
    Region to;
    std::shared_ptr<void> mapping = {};  // keeps `from` mapped in this process
  };

  DirectCopy(pid_t process, std::vector<Read> reads);

 private:
  int copy(std::span<const Piece> slice) override;

  pid_t process_;
  std::vector<Read> reads_;
};

}  // namespace tx
