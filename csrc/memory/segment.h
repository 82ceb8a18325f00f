// A segment of shared memory: a sealed memfd that its owner divides into blocks, and the record of
// which processes hold each block.
//
// The record needs no connection between the processes, and no clean-up after a death:
//
// - A holder proves that it is alive by a read lock on a byte of the file, which the kernel drops
//   with the holder's open file description (fcntl(2)). Each child that it forks while it holds
//   blocks gets the next byte, and keeps that locked until it ends.
// - Behind the mapped part of the file lies a sparse table, with a row for each block and a column
//   for each holder. An entry names a range of those bytes: the holder's own while it holds the
//   block, and those of the children that it has forked meanwhile.
//
// So a block is held if any entry in its row names a range with a lock in it. A lock for each block
// would need no table, but the kernel searches a file's locks one by one. Thread-safe.
#pragma once

#include <map>
#include <optional>

#include "base/fd.h"

namespace tx::shared {

// A block's place in its segment.
struct Range {
  uint64_t offset = 0, size = 0;
  uint64_t row = 0;
};

class Segment;
using SegmentPtr = std::shared_ptr<Segment>;

class Segment : public std::enable_shared_from_this<Segment> {
 public:
  // The size of the header, and of the smallest block.
  static constexpr size_t kUnit = 64;

  // Both throw kLimitExceeded. open() maps a peer's segment, unless this process has mapped it
  // already. It throws kPeerLost for a file that its sender could shrink.
  static SegmentPtr create(size_t size);
  static SegmentPtr open(const Fd& file);
  // Where this process is the last that holds blocks of a peer's segment, frees its other pages.
  static void trim_orphans();

  Segment() = default;
  Segment(const Segment&) = delete;
  ~Segment();

  uint64_t id() const { return id_; }
  std::byte* data() const { return data_; }
  size_t size() const { return size_; }
  // Only for the owner: the descriptor to pass to peers.
  int descriptor() const { return passed_file_; }

  // Holds a block until the result is dropped. Throws kLimitExceeded.
  std::shared_ptr<void> hold(Range block);
  // Returns the block that this process holds at an offset.
  std::optional<Range> held_at(uint64_t offset) const;

  // The rest is only for the owner.
  bool is_held(Range block) const;
  // Gives the block pages, so that touching it cannot fail. Throws kLimitExceeded.
  void reserve_pages(Range block);
  void free_pages(Range block);

 private:
  struct Header;
  struct Entry;
  struct Held {
    Range block;
    uint64_t first_child;  // the number of the first child that has inherited it, or will
    size_t count = 0;
  };

  bool is_owned() const { return passed_file_ >= 0; }
  Header& header() const;
  void map(int file, size_t size);
  void become_holder();
  off_t position_of(Range block, size_t column) const;
  bool write_entry(Range block, const Entry& entry) const;
  void drop(uint64_t offset) noexcept;
  void lock_for_child();
  void become_inherited();

  static const int fork_hooks_;

  uint64_t id_ = 0, inode_ = 0;
  std::byte* data_ = nullptr;
  size_t size_ = 0;
  // These are not Fds, since a forked child has to keep one of them open. A mapping or a peer keeps
  // the first one's description open, so it has no locks. The last is open only during a fork.
  int passed_file_ = -1, file_ = -1, childs_file_ = -1;

  uint32_t holder_ = 0;  // 0 until this process has held a block
  size_t column_ = 0;
  uint64_t children_ = 0;
  std::map<uint64_t, Held> held_;  // by offset
  bool has_dropped_ = true;        // since trim_orphans() last freed pages
  bool inherited_ = false;
};

}  // namespace tx::shared
