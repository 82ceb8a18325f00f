// A received head, and the plan for its tensors: where each lands, and where it goes from there.
//
// An offered tensor lands straight in `into` if there is one by then, and otherwise in a block of
// the pool. Inline tensors have landed already, in the head.
//
// A tensor lands on a GPU only if that is its one destination, with its signs as they are. So what
// is left to copy afterwards always starts from the host.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "memory/cursor.h"
#include "memory/direct_copy.h"
#include "memory/local_copy.h"
#include "memory/pool.h"
#include "protocol/outputs.h"
#include "protocol/pairing.h"
#include "protocol/payload.h"

namespace tx {

Error into_moved();

// Where new tensors go. NumPy's stay on the host.
enum class OutputLocation : uint8_t { kAsSent, kHost, kGpu };

// Copies from host memory to GPUs.
struct Uploads {
  std::vector<Region> from, to;
};

class IncomingMessage {
 public:
  struct Offered {
    size_t index;
    const Region* destination;
    int source, source_pinned_by;  // as its owner numbers GPUs
    bool needs_lease;              // it cannot be pulled, or copied directly
  };

  explicit IncomingMessage(std::string head);
  IncomingMessage(const IncomingMessage&) = delete;  // it points into itself

  size_t head_size() const { return head_.size(); }
  uint64_t inline_size() const { return size - offered_size; }

  // Aims the message at `into`, or at new tensors if that is null. Throws kMismatch or kBadValue.
  void bind(Payload* into, OutputLocation where);

  // The new GPU tensors that it needs. `outputs` has to hold them before they are written.
  std::vector<OutputSpec> output_specs() const;
  bool needs_outputs() const { return !output_numbers_.empty(); }

  // Chooses where the offered tensors land. Throws kLimitExceeded.
  void choose_destinations(bool allow_in_place);
  void clear_destinations();
  // Lets go of `into`'s memory, and keeps the blocks.
  void finish() { destinations_.clear(); }
  // For one that has been placed and not finished: copies to blocks what landed in its receive's
  // memory, so that it can be placed again. If it throws, the message is as it was.
  using Download = std::function<void(const Region& on_gpu, std::byte* to)>;
  void copy_to_blocks(const Download& download);
  // Whether some of it lands in memory that is the receive's own: `into`, or a new GPU tensor.
  bool is_in_place() const { return in_place_; }
  bool destinations_intact() const;
  bool needs_lease() const;

  // For a transport's read.
  std::vector<Offered> offered() const;
  std::string path_of(size_t tensor) const;
  // It has read those that need a lease, and perhaps the others.
  void note_read(bool all) { read_ = all ? Read::kAll : Read::kLeased; }
  // Of the rest: the tensors that a direct copy can take, and the Pull that gets what is left.
  std::vector<DirectCopy::Read> direct_reads() const;
  std::pair<std::string, Cursor> pull(bool after_direct_copy) const;
  std::string no_bits() const { return std::string((locations_.size() + 7) / 8, '\0'); }

  // Once all has landed: copies the inline tensors, and returns the copies that are left to do.
  // Throws kMismatch or kLimitExceeded before it writes to `into`.
  std::vector<Placement> place();
  // Adds copies to blocks of what has landed in `into` on the host, for copy_to_blocks().
  void keep_copies(std::vector<Placement>& placements);
  // And those to GPUs, which come after them.
  Uploads take_uploads() { return std::exchange(uploads_, {}); }
  // Whether the placements change what has landed, so that they cannot be run a second time.
  bool consumed_by_placing() const { return in_place_ || flips_in_place_; }

  std::string_view tag;
  Manifest manifest;
  uint64_t size = 0;          // of all its tensors,
  uint64_t offered_size = 0;  // and of those that are not inline
  std::vector<Pair> pairs;    // with `into`
  // For each tensor that did not go to `into`, its memory.
  std::vector<pool::Block> blocks;
  // Which of the new GPU tensors a node is, if any.
  std::optional<size_t> output_of(const Node& node) const;
  std::shared_ptr<Outputs> outputs;
  bool from_gpu = false;  // some of its tensors are on one at their owner

 private:
  enum class Read { kNothing, kLeased, kAll };

  bool needs_lease(size_t tensor) const;
  bool is_unread(size_t tensor) const;
  void choose_gpu_destinations();
  bool is_direct(size_t tensor) const;
  size_t target_of(const Pair& pair) const { return into_->manifest.nodes[pair.into_node].value; }
  size_t source_of(const Pair& pair) const { return manifest.nodes[pair.message_node].value; }
  Region new_block(size_t tensor);
  SignFlip flip(size_t tensor, uint32_t target_signs) const;
  void check_clashes() const;

  std::string head_;
  std::vector<uint64_t> locations_;
  std::vector<Region> destinations_;
  bool in_place_ = false;
  bool flips_in_place_ = false;
  Read read_ = Read::kNothing;

  std::map<std::pair<size_t, Library>, size_t> output_numbers_;  // by tensor and library
  Uploads uploads_;
  std::vector<pool::Block> flipped_;  // on their way to a GPU

  const Payload* into_ = nullptr;
  std::vector<bool> own_;  // for each tensor, whether the result needs it in a block
  // Indices into `pairs`. For each tensor of `into`, the pair that fills it; and the pairs that
  // would fill it with another tensor, as when only the receiver's weights are tied.
  std::vector<uint32_t> filled_by_;
  std::vector<uint32_t> clashes_;
};

}  // namespace tx
