// A connection in memory, which stalls, takes and gives any part of what it is asked, and breaks.
#pragma once

#include <deque>

#include "rig.h"
#include "simulation/batch.h"

namespace tx::test {

// How the connections of a run behave.
struct Weather {
  Dice& dice;
  size_t capacity;
  uint64_t stall_odds, cut_short_odds;

  size_t allow(size_t size) {
    if (size == 0 || dice.one_in(stall_odds)) return 0;
    return dice.one_in(cut_short_odds) ? dice.up_to(size) : size;
  }
};

// One direction.
struct Pipe {
  // Lent bytes stay where they are until they are read, as with vmsplice.
  struct Chunk {
    std::string copy;
    std::string_view unread;
  };

  // Loses any number of the last bytes.
  void cut(Dice& dice) {
    size = dice.below(size + 1);
    ended = true;
    delayed = dice.one_in(2);
  }

  std::deque<Chunk> chunks;
  size_t size = 0;
  bool ended = false;
  bool delayed = false;  // nothing arrives for now, not even its end
};

class Socket final : public MemoryChannel {
 public:
  Socket(Weather& weather, Pipe& in, Pipe& out) : weather_(weather), in_(in), out_(out) {}
  ~Socket() override { out_.ended = true; }

  size_t read(std::span<const iovec> pieces) override {
    if (in_.delayed) return 0;
    if (in_.size == 0 && in_.ended) throw Error(ErrorCode::kPeerLost, kEnded);
    const size_t moved = move(pieces, in_.size, [&](char* to, size_t size) {
      std::string_view& unread = in_.chunks.front().unread;
      size = std::min(size, unread.size());
      read_remotely(to, unread.data(), size);
      unread.remove_prefix(size);
      if (unread.empty()) in_.chunks.pop_front();
      return size;
    });
    in_.size -= moved;
    return moved;
  }

  size_t write(std::span<const iovec> pieces) override { return put(pieces, pieces.size()); }
  size_t write_zero_copy(std::span<const iovec> pieces, bool header) override {
    return put(pieces, header);
  }

  static constexpr std::string_view kEnded = "the connection ended";

 private:
  // Copies the first `copied` pieces, and lends the others.
  size_t put(std::span<const iovec> pieces, size_t copied) {
    const size_t room = out_.ended ? 0 : weather_.capacity - out_.size;
    size_t piece = 0;
    const size_t moved = move(pieces, room, [&](char* from, size_t size) {
      check(!__asan_region_is_poisoned(from, size), "promise 3: memory is sent after its use");
      Pipe::Chunk& chunk = out_.chunks.emplace_back();
      chunk.unread = {from, size};
      if (piece++ < copied) chunk.unread = chunk.copy = chunk.unread;
      return size;
    });
    out_.size += moved;
    return moved;
  }

  template <class Copy>
  size_t move(std::span<const iovec> pieces, size_t most, Copy copy) {
    size_t wanted = 0;
    for (const iovec& piece : pieces) wanted += piece.iov_len;
    const size_t allowed = weather_.allow(std::min(wanted, most));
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

  Weather& weather_;
  Pipe &in_, &out_;
};

}  // namespace tx::test
