// Says where a receive wants each tensor of its message, before any byte has moved.
//
// A tensor of the message may be wanted in several places at once, as tied weights are:
//
// - in a block of the receive pool, if it becomes a new host tensor or a long string;
// - in tensors of `into`;
// - in new GPU tensors, which are called outputs.
//
// The last two kinds are its targets. Used under the engine's lock.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "protocol/outputs.h"
#include "protocol/pairing.h"
#include "protocol/payload.h"

namespace tx {

// Where the receive wants new tensors. NumPy arrays stay on the host in every case.
enum class OutputLocation : uint8_t { kAsSent, kHost, kGpu };

class Binding {
 public:
  struct Target {
    size_t tensor;  // of the message
    const Region& region;
    uint8_t signs;  // as in TensorSpec
  };

  // Two tensors of the message that go to the same memory, as when only the receiver's weights are
  // tied. That is an error unless their bytes are equal.
  struct Conflict {
    Pair first, second;
  };

  // Until bind() is called, every tensor is wanted in a block.
  explicit Binding(const Manifest& message) : message_(message) {}

  // Replaces the binding. `into` may be null. Throws kMismatch or kBadValue.
  void bind(Payload* into, OutputLocation output_location);
  void clear() { bind(nullptr, OutputLocation::kHost); }

  const Payload* into() const { return into_; }
  const std::vector<Pair>& pairs() const { return pairs_; }
  const std::vector<Conflict>& conflicts() const { return conflicts_; }
  // Throws kMismatch unless the tensors of each conflict are `equal`.
  void check_conflicts(const std::function<bool(size_t, size_t)>& equal) const;
  // Once their tensors are known to be equal, both tensors of each conflict get its target.
  void accept_conflicts();
  size_t tensor_of(const Pair& pair) const { return message_.nodes[pair.message_node].value; }

  bool wants_block(size_t tensor) const { return uses_.empty() || uses_[tensor].block; }
  size_t target_count(size_t tensor) const { return uses_[tensor].targets; }
  // `outputs` must have been set, if the binding needs any.
  void for_each_target(std::invocable<Target> auto visit) const {
    for (const auto& [key, number] : output_numbers_) {
      visit(Target{key.first, outputs->regions[number], 0});
    }
    for (const Pair* pair : filled_by_) {
      if (pair) visit(target_of(*pair));  // a publication's long strings are not written
    }
    for (const Conflict& conflict : accepted_) visit(target_of(conflict.second));
  }

  bool needs_outputs() const { return !output_numbers_.empty(); }
  std::vector<OutputSpec> output_specs() const;
  // Returns the index among the outputs of a tensor's node, if that node becomes an output.
  std::optional<size_t> output_of(const Node& node) const;
  std::shared_ptr<Outputs> outputs;  // set once they have been made

 private:
  struct Uses {
    bool block = false;
    uint32_t targets = 0;
  };

  Target target_of(const Pair& pair) const {
    const size_t target = into_->manifest.nodes[pair.into_node].value;
    return {tensor_of(pair), into_->regions[target], into_->manifest.tensors[target].signs};
  }
  void bind_into(Payload& into);
  void bind_new_tensor(const Node& node, OutputLocation output_location);

  const Manifest& message_;
  const Payload* into_ = nullptr;
  std::vector<Uses> uses_;  // for each tensor of the message; empty if all go to blocks
  std::vector<Pair> pairs_;
  std::vector<const Pair*> filled_by_;  // for each tensor of `into`, the first pair that names it
  std::vector<Conflict> conflicts_, accepted_;
  std::map<std::pair<size_t, Library>, size_t> output_numbers_;  // by tensor and library
};

}  // namespace tx
