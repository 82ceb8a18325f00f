// A reliable, ordered stream of bytes to and from one peer. Nothing here blocks.
// Used under the engine's lock.
#pragma once

#include <sys/uio.h>

#include <cstddef>
#include <span>

namespace tx {

class Channel {
 public:
  virtual ~Channel() = default;

  // Both return the bytes moved, which is 0 if none can be now. Only read() reports the end of the
  // stream, by throwing, and only after the last byte: what a dying peer wrote is never lost.
  virtual size_t read(std::span<const iovec> pieces) = 0;
  virtual size_t write(std::span<const iovec> pieces) = 0;

  // Like write(), but the channel may refer to the memory in place of copying it, until the peer
  // has read that far. The first piece is always copied if `header`. Once some of a range has been
  // lent, the rest of it has to be written next; if it is replaced, either version may arrive.
  virtual size_t write_zero_copy(std::span<const iovec> pieces, bool /*header*/) {
    return write(pieces);
  }

  // The channel's descriptor has changed state.
  virtual void notify(bool hung_up) = 0;
  // Makes sure that the descriptor fires when there is more to read or, if asked, room to write.
  // False if there already is.
  virtual bool prepare_to_sleep(bool wants_to_write) = 0;

  // Bytes written that would be lost if this process ended now.
  virtual size_t undelivered() const = 0;
  // Called about once a second, to give back memory that is not in use, and to check on the peer.
  virtual void trim() = 0;
};

}  // namespace tx
