#include "protocol/binding.h"

namespace tx {
namespace {

// What errors call the value that is written.
const char* name_of(const Payload& into) { return into.writable ? "target" : "into"; }

}  // namespace

void Binding::bind(Payload* into, OutputLocation output_location) {
  into_ = nullptr;
  outputs.reset();
  uses_.clear();
  pairs_.clear();
  filled_by_.clear();
  conflicts_.clear();
  accepted_.clear();
  output_numbers_.clear();
  if (!into && output_location == OutputLocation::kHost) return;

  uses_.resize(message_.tensors.size());
  if (into) bind_into(*into);
  // A node that has no pair needs new memory. Even with `into` there may be some: the bytes of a
  // long string, or a tensor that is an attribute of a container.
  auto next_pair = pairs_.begin();
  for (size_t index = 0; index < message_.nodes.size(); ++index) {
    if (next_pair != pairs_.end() && next_pair->message_node == index) {
      ++next_pair;
    } else if (message_.nodes[index].has_tensor()) {
      bind_new_tensor(message_.nodes[index], output_location);
    }
  }
}

void Binding::bind_into(Payload& into) {
  pairs_ = pair_up(message_, into.manifest, name_of(into));
  into_ = &into;
  filled_by_.resize(into.regions.size());
  for (const Pair& pair : pairs_) {
    const size_t target = into.manifest.nodes[pair.into_node].value;
    if (!into.regions[target].hold()) {
      throw Error(ErrorCode::kBadValue, name_of(into), into.manifest.path_to(pair.into_node),
                  " lost its memory while the call was waiting: its storage was resized. "
                  "Nothing was written.");
    }
    const Pair*& first = filled_by_[target];
    if (!first) {
      first = &pair;
      ++uses_[tensor_of(pair)].targets;
    } else if (tensor_of(*first) != tensor_of(pair)) {
      conflicts_.push_back({*first, pair});
    }
  }
}

void Binding::check_conflicts(const std::function<bool(size_t, size_t)>& equal) const {
  for (const auto& [first, second] : conflicts_) {
    const size_t a = tensor_of(first), b = tensor_of(second);
    if (message_.tensors[a].signs == message_.tensors[b].signs && equal(a, b)) continue;
    throw Error(ErrorCode::kMismatch, name_of(*into_), into_->manifest.path_to(first.into_node),
                " and ", name_of(*into_), into_->manifest.path_to(second.into_node),
                " are the same memory, but the message has different values for them. "
                "Nothing was written.");
  }
}

void Binding::accept_conflicts() {
  accepted_ = std::exchange(conflicts_, {});
  for (const Conflict& conflict : accepted_) ++uses_[tensor_of(conflict.second)].targets;
}

void Binding::bind_new_tensor(const Node& node, OutputLocation output_location) {
  const bool sent_from_gpu = message_.tensors[node.value].device != kHost;
  const bool wanted_on_gpu = output_location == OutputLocation::kAsSent
                                 ? sent_from_gpu
                                 : output_location == OutputLocation::kGpu;
  const bool can_be_on_gpu = node.kind == Kind::kTensor && node.library != Library::kNumpy;
  if (!wanted_on_gpu || !can_be_on_gpu) {
    uses_[node.value].block = true;
  } else if (output_numbers_.try_emplace({node.value, node.library}, output_numbers_.size())
                 .second) {
    ++uses_[node.value].targets;
  }
}

std::vector<OutputSpec> Binding::output_specs() const {
  std::vector<OutputSpec> specs(output_numbers_.size());
  for (const auto& [key, number] : output_numbers_) {
    const auto [tensor, library] = key;
    const TensorSpec& spec = message_.tensors[tensor];
    const std::span<const int64_t> shape = message_.shape(spec);
    specs[number] = {
        library, std::string(message_.view(spec.dtype)), {shape.begin(), shape.end()}, spec.size};
  }
  return specs;
}

std::optional<size_t> Binding::output_of(const Node& node) const {
  auto found = output_numbers_.find({node.value, node.library});
  return found == output_numbers_.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace tx
