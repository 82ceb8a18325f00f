// A segment of shared memory: a sealed memfd, mapped whole, that its owner divides into blocks.
//
// A process other than the owner holds a block by a read lock on the block's range of the file. The
// locks belong to an open file description (fcntl(2)), so the kernel drops them when their holder
// dies, and the owner can test them with no connection to any holder. A forked child gets a
// description of its own, which locks the blocks that were held at the fork until the child ends.
//
// Thread-safe.
#pragma once

#include <map>
#include <optional>

#include "base/fd.h"

namespace tx::shared {

// A block's place in its segment.
struct Range {
  uint64_t offset = 0, size = 0;
};

class Segment;
using SegmentPtr = std::shared_ptr<Segment>;

class Segment : public std::enable_shared_from_this<Segment> {
 public:
  static constexpr size_t kHeaderSize = 64;  // the header has the id

  // Both throw kLimitExceeded. open() maps a peer's segment, unless this process has mapped it
  // already. It throws kPeerLost for a file that its sender could shrink.
  static SegmentPtr create(size_t size);
  static SegmentPtr open(const Fd& file);

  Segment() = default;
  Segment(const Segment&) = delete;
  ~Segment();

  uint64_t id() const { return id_; }
  std::byte* data() const { return data_; }
  size_t size() const { return size_; }
  // Only for the owner: the descriptor to pass to peers.
  int descriptor() const { return file_; }

  // Holds a block until the result is dropped. Throws kLimitExceeded.
  std::shared_ptr<void> hold(Range block);
  // Returns the block that this process holds at an offset.
  std::optional<Range> held_at(uint64_t offset) const;

  // The rest is only for the owner.
  bool is_held_elsewhere(Range block) const;
  // Gives the block pages, so that touching it cannot fail. Throws kLimitExceeded.
  void reserve_pages(Range block);
  // The block must consist of whole pages.
  void free_pages(Range block);

 private:
  struct Held {
    uint64_t size;
    size_t count;
  };

  void map(int file, size_t size);
  void drop(Range block) noexcept;
  void lock_for_child();
  void become_inherited();

  static const int fork_hooks_;

  uint64_t id_ = 0, inode_ = 0;
  std::byte* data_ = nullptr;
  size_t size_ = 0;
  bool owned_ = false, inherited_ = false;
  // These two are not Fds, since a forked child has to keep one of them open. The first has this
  // process's locks. The second is open only during a fork.
  int file_ = -1, childs_file_ = -1;
  std::map<uint64_t, Held> held_;  // by offset
};

}  // namespace tx::shared
