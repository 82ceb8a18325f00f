// The direct copy: reading another process's memory with process_vm_readv(2).
//
// Only the receiver ever copies. Were the sender to write its half, a sender that was stopped
// could go on writing into memory that the receiver had long taken back.
#pragma once

#include <sys/types.h>

#include <string>

#include "base/copier.h"
#include "base/secret.h"
#include "memory/region.h"

namespace tx {

// Lets a peer check that a process id is ours, by reading a random word of our memory. The id that
// a socket reports may be wrong: older gVisor gives each caller its own.
//
// No other process may hold the word. So each connection draws its own, when the peer's process
// already exists and cannot inherit it through a fork, and the peer is told only its digest.
struct Probe {
  static Probe of(const Secret& word);

  uint64_t address = 0;
  Secret digest{};
};

// Checks that the probe's word can be read in that process. Returns why not, or "".
std::string probe_direct_copy(pid_t process, const Probe& probe);
std::string why_direct_copy_failed(int code);

class DirectCopy final : public Job {
 public:
  struct Read {
    uint64_t address;
    Region to;  // contiguous
  };

  DirectCopy(pid_t process, std::vector<Read> reads);

 private:
  int copy(std::span<const Piece> slice) override;

  pid_t process_;
  std::vector<Read> reads_;
};

}  // namespace tx
