// An in-memory Channel with injected faults: stalls, partial reads and writes, delays and cuts.
// Single-threaded.
#pragma once

#include <deque>

#include "simulation/checked_value.h"
#include "test_endpoint.h"

namespace tx::test {

// The settings that all the connections of a run share.
struct Network {
  Random& random;
  size_t capacity;  // of each pipe, in bytes
  uint64_t stall_odds, partial_odds;

  // Returns how many of `size` bytes one read or write moves.
  size_t allowed_bytes(size_t size) {
    if (size == 0 || random.one_in(stall_odds)) return 0;
    return random.one_in(partial_odds) ? random.log_uniform(size) : size;
  }
};

// One direction of a connection.
struct Pipe {
  // `unread` points into `copy` or, after a zero-copy send, into the sender's memory. As with
  // vmsplice, that memory is not read until the receiver reads the bytes.
  struct Segment {
    std::string copy;
    std::string_view unread;
  };

  // Ends the stream, and drops a random number of the last bytes in flight.
  void cut(Random& random) {
    size = random.below(size + 1);
    ended = true;
    delayed = random.one_in(2);
  }

  std::deque<Segment> segments;
  size_t size = 0;
  bool ended = false;
  bool delayed = false;  // while set, the reader sees neither bytes nor the end of the stream
};

class FakeSocket final : public MemoryChannel {
 public:
  FakeSocket(Network& network, Pipe& in, Pipe& out) : network_(network), in_(in), out_(out) {}
  ~FakeSocket() override { out_.ended = true; }

  size_t read(std::span<const iovec> pieces) override {
    if (in_.delayed) return 0;
    if (in_.size == 0 && in_.ended) throw Error(ErrorCode::kPeerLost, kEnded);
    const size_t moved = move_bytes(pieces, in_.size, [&](char* to, size_t size) {
      std::string_view& unread = in_.segments.front().unread;
      size = std::min(size, unread.size());
      read_remotely(to, unread.data(), size);
      unread.remove_prefix(size);
      if (unread.empty()) in_.segments.pop_front();
      return size;
    });
    in_.size -= moved;
    return moved;
  }

  size_t write(std::span<const iovec> pieces) override { return enqueue(pieces, pieces.size()); }
  size_t write_zero_copy(std::span<const iovec> pieces, bool header) override {
    return enqueue(pieces, header);
  }

  static constexpr std::string_view kEnded = "the connection ended";

 private:
  // Copies the first `copied` pieces into the pipe, and queues the others by reference (zero-copy).
  size_t enqueue(std::span<const iovec> pieces, size_t copied) {
    const size_t space = out_.ended ? 0 : network_.capacity - out_.size;
    size_t piece = 0;
    const size_t moved = move_bytes(pieces, space, [&](char* from, size_t size) {
      check(!__asan_region_is_poisoned(from, size),
            "memory lifetime: memory is sent after its use");
      Pipe::Segment& segment = out_.segments.emplace_back();
      segment.unread = {from, size};
      if (piece++ < copied) segment.unread = segment.copy = segment.unread;
      return size;
    });
    out_.size += moved;
    return moved;
  }

  // Calls `copy` on as much of `pieces` as the network allows, up to `most` bytes, and returns that
  // count. `copy` returns how many bytes it has handled, and is called again for the remainder.
  template <class Copy>
  size_t move_bytes(std::span<const iovec> pieces, size_t most, Copy copy) {
    size_t wanted = 0;
    for (const iovec& piece : pieces) wanted += piece.iov_len;
    const size_t allowed = network_.allowed_bytes(std::min(wanted, most));
    size_t left = allowed;
    for (const iovec& piece : pieces) {
      const size_t size = std::min(piece.iov_len, left);
      for (size_t done = 0; done < size;) {
        done += copy(static_cast<char*>(piece.iov_base) + done, size - done);
      }
      left -= size;
    }
    return allowed;
  }

  Network& network_;
  Pipe &in_, &out_;
};

}  // namespace tx::test
