// Zero-copy send: passes memory's pages to a socket through a pipe, with vmsplice and splice.
//
// MSG_ZEROCOPY would need no pipe, but it counts against RLIMIT_MEMLOCK, and it still copies when
// the peer is on the same machine, as containers often are. Used under the engine's lock.
#pragma once

#include <sys/uio.h>

#include <span>

#include "base/fd.h"

namespace tx {

class Splicer {
 public:
  // Puts as many of these bytes as fit into the pipe, which must be empty. It puts none in if the
  // pipe cannot be made or vmsplice fails.
  void load(std::span<const iovec> pieces);
  bool loaded() const { return loaded_ > 0; }
  // Moves up to `limit` bytes from the pipe to the socket. Behaves like send(2) with MSG_NOSIGNAL.
  ssize_t send(const Fd& socket, size_t limit);
  // Closes the pipe if it has not been used since the last call.
  void trim();

 private:
  bool open();

  Fd read_end_, write_end_;
  size_t loaded_ = 0;
  bool used_ = false;
  bool failed_ = false;  // load() does nothing until the next trim()
};

}  // namespace tx
