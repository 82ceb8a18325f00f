// Sends memory to a socket without copying it, by passing its pages through a pipe.
//
// MSG_ZEROCOPY would need no pipe, but it counts against RLIMIT_MEMLOCK, and copies after all when
// the peer is on the same machine, as containers often are.
#pragma once

#include <sys/uio.h>

#include <span>

#include "base/fd.h"

namespace tx {

class Splicer {
 public:
  // Puts the first of these bytes into the empty pipe; none, if that cannot be done here.
  void load(std::span<const iovec> pieces);
  bool loaded() const { return loaded_ > 0; }
  // Moves up to `limit` of them on. Like send(2) with MSG_NOSIGNAL.
  ssize_t send(const Fd& socket, size_t limit);
  // Closes the pipe if it has not been used since the last call.
  void trim();

 private:
  bool open();

  Fd read_end_, write_end_;
  size_t loaded_ = 0;
  bool used_ = false;
  bool failed_ = false;  // until the next trim()
};

}  // namespace tx
