// Channel: a reliable, ordered stream of bytes to and from one peer. No method blocks.
//
// There are two interfaces in this folder. shm and tcp implement Channel. A channel carries all the
// frames of a link (the authenticated connection between two endpoints): control messages, small
// tensors, and large tensors that nothing else moves. ucx, nixl, cuda_ipc and nccl implement
// Transport (transport.h). A transport moves only tensor bytes, and relies on a link for its
// addresses, keys and control messages.
//
// Each channel has a socket, which the engine polls with edge-triggered epoll.
// Used under the engine's lock.
#pragma once

#include <sys/uio.h>

#include <cstddef>
#include <span>
#include <vector>

#include "base/fd.h"

namespace tx {

class Channel {
 public:
  virtual ~Channel() = default;

  // Both return the number of bytes moved, which is 0 if the call would block. Only read() reports
  // the end of the stream, by throwing, and only after the last byte, so what a dying peer wrote is
  // never lost.
  virtual size_t read(std::span<const iovec> pieces) = 0;
  virtual size_t write(std::span<const iovec> pieces) = 0;

  // Like write(), but the channel may keep a reference to the memory instead of copying it, until
  // the peer has read those bytes. If `header` is true, the first piece is always copied. After a
  // partial write the channel may already refer to the rest of the range, so that rest has to be
  // written next. If other bytes are written in its place, either version may arrive.
  virtual size_t write_zero_copy(std::span<const iovec> pieces, bool /*header*/) {
    return write(pieces);
  }

  // These pass descriptors, if the peer is on this host. The peer can take one by the time that it
  // reads what was written next, unless either side has run out of descriptors.
  virtual void send_descriptor(int) {}
  virtual std::vector<Fd> take_descriptors() { return {}; }

  // Called when epoll reports an event on the channel's socket.
  virtual void notify(bool hung_up) = 0;
  // Arranges for an event on the socket when there is more to read or, if `wants_to_write`, space
  // to write. Returns false if there already is, in which case the caller must not sleep.
  virtual bool prepare_to_sleep(bool wants_to_write) = 0;

  // Bytes written that would be lost if this process ended now.
  virtual size_t undelivered() const = 0;
  // Called about once a second, to free unused memory and to check that the peer is reachable.
  virtual void trim() = 0;
};

}  // namespace tx
