#include "memory/direct_copy.h"

#include <sys/uio.h>

#include <array>
#include <system_error>

#include "base/error.h"

namespace tx {
namespace {

// One side of a call of process_vm_readv. It is kept on the stack, since a helper thread could not
// report a failed allocation.
struct Runs {
  void add(const View& view, int64_t offset, size_t size) {
    const uintptr_t address = reinterpret_cast<uintptr_t>(view.data) + offset;
    if (count == 0 || address != end) runs[count++] = {reinterpret_cast<void*>(address), 0};
    runs[count - 1].iov_len += size;
    end = address + size;
  }
  bool full() const { return count == runs.size(); }

  std::array<iovec, kPiecesPerSlice> runs;
  size_t count = 0;
  uintptr_t end = 0;
};

}  // namespace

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
  Runs local, remote;
  size_t total = 0;
  auto flush = [&] {
    const ssize_t copied =
        process_vm_readv(process_, local.runs.data(), std::exchange(local.count, 0),
                         remote.runs.data(), std::exchange(remote.count, 0), 0);
    return copied < 0 ? errno : size_t(copied) < std::exchange(total, 0) ? EFAULT : 0;
  };
  for (auto [item, offset, size] : slice) {
    const auto& [from, to, mapping] = reads_[item];
    if (!to.intact()) return EFAULT;
    if (mapping) {
      copy_between(from, to.view, offset, size);
      continue;
    }
    for (const size_t end = offset + size; offset < end;) {
      const auto [source, destination, step] = common_run(from, to.view, offset, end - offset);
      remote.add(from, source, step);
      local.add(to.view, destination, step);
      offset += step;
      total += step;
      if (const int code = local.full() || remote.full() ? flush() : 0) return code;
    }
  }
  return total > 0 ? flush() : 0;
}

}  // namespace tx
