// A received head, and the plan that takes its tensors to the memory that a receive wants them in.
//
// The receiver calls it in four steps:
//
// 1. bind() pairs the tensors with those of `into`, or with new ones. See binding.h.
// 2. choose_destinations() picks the memory that each offered tensor is first written to. That is
//    one of its targets where possible ("in place"), and otherwise a block of the receive pool. An
//    inline tensor is in the head already, and a shared tensor stays where it is.
// 3. offered(), direct_reads() and pull() divide the tensors among a transport, the direct copy
//    and the link, in that order.
// 4. place() copies each tensor from its destination to the rest of its targets.
//
// If `into` has tied tensors and the message does not, steps 2 and 3 first run for each round of a
// TieCheck, with destinations for only that round's tensors.
//
// Used under the engine's lock.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "memory/cursor.h"
#include "memory/direct_copy.h"
#include "memory/local_copy.h"
#include "memory/pool.h"
#include "protocol/sources.h"
#include "protocol/tie_check.h"

namespace tx {

// The error for a tensor of `into` whose storage was resized or moved during the transfer.
Error into_moved();

// Copies from host memory to GPUs.
struct Uploads {
  std::vector<Region> from, to;
};

class IncomingMessage {
 public:
  struct Offered {
    size_t index;
    const Region* destination;
    int source, source_pinned_by;  // GPU ordinals in the owner's process, or kHost
    bool needs_lease;              // only a transport can move it
    const View* layout;            // at the owner, if it is strided and the head has that
  };
  // Copies a tensor from a GPU to the host, and waits for that.
  using Download = std::function<void(const Region& on_gpu, std::byte* to)>;

  // Decodes and validates the head.
  explicit IncomingMessage(std::string head, const FindSegment& find_segment = {});
  IncomingMessage(const IncomingMessage&) = delete;  // it points into itself

  size_t head_size() const { return head_.size(); }
  uint64_t inline_size() const { return size - offered_size; }
  // Returns a tensor's path in the value, for errors.
  std::string path_of(size_t tensor) const;

  // Whether a tensor is to be shared, but its segment could not be mapped.
  bool lacks_a_segment() const;
  // Returns the sender's own memory, if that is where the tensor's block lies. It may be strided.
  const View* shared_view(size_t tensor) const;
  // The bytes of the tensors that the receive gets as the sender's own memory.
  uint64_t shared_size() const;

  // Step 1. `into` may be null. Throws kMismatch or kBadValue.
  void bind(Payload* into, OutputLocation output_location);

  // Step 2. Throws kLimitExceeded.
  void choose_destinations(bool allow_in_place);
  void clear_destinations();
  // Whether bytes may go straight to the receive's own memory (`into`, or new GPU tensors), or are
  // read only for its TieCheck. If so, the message has to start again for another receive.
  bool is_in_place() const { return in_place_; }
  bool destinations_intact() const;
  // The bytes of the offered tensors that have a destination.
  uint64_t wanted_size() const;

  // Whether the destinations are those of a round of the TieCheck. Once its bytes have arrived,
  // the job computes their digests, and end_round() takes those. That may throw kMismatch.
  bool is_checking_ties() const { return checking_ties_; }
  std::shared_ptr<Job> digest_round() const;
  void end_round(const Job& job);

  // Step 3.
  bool has_bytes_to_move() const;
  bool needs_lease() const;
  // A tensor that is not to be read now has an empty destination.
  std::vector<Offered> offered() const;
  // Records that transports have read the tensors that need a lease or, with `all`, every tensor.
  void note_read(bool all) { read_ = all ? Read::kAll : Read::kLeased; }
  // If process_vm_readv is not allowed, these are only the tensors in mapped segments.
  std::vector<DirectCopy::Read> direct_reads(bool may_read_process);
  // Records that the last direct_reads() have succeeded. Returns the bytes of process_vm_readv.
  uint64_t note_copied();
  // Returns the body of the Pull for the tensors that are left, and where their Data goes.
  std::pair<std::string, RegionStreamPtr> pull() const;
  std::string empty_pull() const { return std::string((locations_.size() + 7) / 8, '\0'); }

  // Step 4. Copies the inline tensors at once, and returns the host copies that are left to do.
  // Throws kMismatch or kLimitExceeded before it writes to `into`.
  std::vector<Placement> place();
  // Returns the copies to GPUs, which must run after the host copies.
  Uploads take_uploads() { return std::exchange(uploads_, {}); }
  // Whether the message can serve no other receive once it has arrived: its bytes are in this
  // receive's memory, or placing changes their signs.
  bool consumed_by_placing() const { return in_place_ || flips_in_place_; }
  // Releases `into`'s memory, and keeps the blocks.
  void finish() { destinations_.clear(); }

  // These three let a message that was received in place be put back. The first adds to step 4 a
  // backup of the host tensors in blocks. The second, after step 4 and before finish(), copies
  // those that still have no block; if it throws, the message is unchanged. The third does that
  // too, and then unbinds the message.
  void add_backup_copies(std::vector<Placement>& placements);
  void back_up(const Download& download);
  void copy_to_blocks(const Download& download);

  std::string_view tag;
  Manifest manifest;
  uint64_t size = 0;            // the bytes of all its tensors
  uint64_t offered_size = 0;    // the bytes of those that are not inline
  uint64_t shareable_size = 0;  // the bytes of those that are to be shared
  bool from_gpu = false;        // whether the owner has any of them on a GPU
  Binding binding{manifest};
  std::vector<pool::Block> blocks;  // for each tensor; empty if it has no block

 private:
  enum class Read { kNothing, kLeased, kAll };
  class HostCopies;

  bool is_inline(size_t tensor) const;
  bool is_wanted(size_t tensor) const;
  void choose_round_destinations();
  bool can_be_destination(const Binding::Target& target) const;
  Region new_block(size_t tensor);
  Region hold_shared_block(size_t tensor);
  Region packed(size_t tensor);
  Region new_temporary(size_t size);
  const Source& source_of(size_t tensor) const;

  bool needs_lease(size_t tensor) const;
  bool is_unread(size_t tensor) const;
  bool is_direct(size_t tensor, bool may_read_process) const;

  void copy_on_host(const Binding::Target& target, HostCopies& later);
  void copy_to_gpu(const Binding::Target& target, HostCopies& later);
  SignFlip flip_for(const Binding::Target& target) const;

  std::string head_;
  std::vector<uint64_t> locations_;   // for each tensor, as in wire.h
  std::vector<Region> destinations_;  // for each tensor
  std::vector<Source> sources_;       // for each tensor, unless the head has no sources
  std::vector<bool> is_shared_;       // likewise
  std::unique_ptr<TieCheck> tie_check_;
  bool checking_ties_ = false;
  bool in_place_ = false;
  bool flips_in_place_ = false;
  Read read_ = Read::kNothing;
  bool may_read_process_ = false, copied_directly_ = false;
  Uploads uploads_;
  std::vector<pool::Block> temporaries_;  // for step 4
};

}  // namespace tx
