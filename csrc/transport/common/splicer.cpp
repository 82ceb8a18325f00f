#include "transport/common/splicer.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "base/bytes.h"

namespace tx {
namespace {

constexpr int kPipeSize = 1 * MiB;  // the most that an ordinary user may ask for

}  // namespace

bool Splicer::open() {
  int ends[2];
  read_end_ = Fd([&] { return pipe2(ends, O_CLOEXEC | O_NONBLOCK) ? -1 : ends[0]; });
  if (!read_end_) return false;
  write_end_ = Fd([&] { return ends[1]; });
  return fcntl(ends[1], F_SETPIPE_SZ, kPipeSize) > 0;
}

void Splicer::load(std::span<const iovec> pieces) {
  if (failed_) return;
  used_ = true;
  ssize_t taken = write_end_ || open()
                      ? vmsplice(write_end_.get(), pieces.data(), pieces.size(), SPLICE_F_NONBLOCK)
                      : -1;
  failed_ = taken < 0;
  loaded_ = std::max<ssize_t>(taken, 0);
  if (failed_) read_end_ = {}, write_end_ = {};
}

ssize_t Splicer::send(const Fd& socket, size_t limit) {
  // splice() has no flag against SIGPIPE, and the application may not be ignoring it.
  sigset_t sigpipe, before;
  sigemptyset(&sigpipe);
  sigaddset(&sigpipe, SIGPIPE);
  pthread_sigmask(SIG_BLOCK, &sigpipe, &before);
  const size_t size = std::min(limit, loaded_);
  ssize_t sent = splice(read_end_.get(), nullptr, socket.get(), nullptr, size, SPLICE_F_NONBLOCK);
  const int code = errno;
  if (sent < 0 ? code == EPIPE : size_t(sent) < size) {
    const timespec at_once{};
    sigtimedwait(&sigpipe, nullptr, &at_once);
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (sent > 0) loaded_ -= sent;
  errno = code;
  return sent;
}

void Splicer::trim() {
  failed_ = false;
  if (!std::exchange(used_, false) && !loaded()) read_end_ = {}, write_end_ = {};
}

}  // namespace tx
