#include "memory/direct_copy.h"

#include <sys/uio.h>

#include <array>
#include <system_error>

#include "base/error.h"

namespace tx {

Probe Probe::of(const Secret& word) {
  return {reinterpret_cast<uintptr_t>(&word), derive(word, "probe")};
}

std::string probe_direct_copy(pid_t process, const Probe& probe) {
  if (process == 0) return "the peer is in another PID namespace";
  Secret found{};
  iovec local{&found, sizeof found}, remote{reinterpret_cast<void*>(probe.address), sizeof found};
  if (process_vm_readv(process, &local, 1, &remote, 1, 0) < 0) return why_direct_copy_failed(errno);
  return Probe::of(found).digest == probe.digest ? ""
                                                 : "the peer's process id names another process";
}

std::string why_direct_copy_failed(int code) {
  return concat("process_vm_readv failed (", std::generic_category().message(code), ")",
                code == EPERM ? "; Yama's ptrace_scope, a seccomp filter or a different user id "
                                "forbids it"
                              : "");
}

DirectCopy::DirectCopy(pid_t process, std::vector<Read> reads)
    : process_(process), reads_(std::move(reads)) {
  std::vector<size_t> sizes;
  for (const Read& read : reads_) sizes.push_back(read.to.view.size);
  plan(sizes);
}

int DirectCopy::copy(std::span<const Piece> slice) {
  // On the stack, since a helper thread could not report a failed allocation.
  std::array<iovec, kPiecesPerSlice> local{}, remote{};
  size_t total = 0;
  for (size_t i = 0; i < slice.size(); ++i) {
    auto [item, offset, size] = slice[i];
    const Read& read = reads_[item];
    if (!read.to.intact()) return EFAULT;
    local[i] = {read.to.view.data + offset, size};
    remote[i] = {reinterpret_cast<void*>(read.address + offset), size};
    total += size;
  }
  ssize_t copied =
      process_vm_readv(process_, local.data(), slice.size(), remote.data(), slice.size(), 0);
  return copied < 0 ? errno : size_t(copied) < total ? EFAULT : 0;
}

}  // namespace tx
