#include "protocol/incoming_message.h"

#include <algorithm>
#include <unordered_map>

#include "protocol/wire.h"

namespace tx {
namespace {

// Below this, pinning the pages for a direct copy costs more than going through the ring.
constexpr size_t kSmallestDirectRead = 32 * KiB;
constexpr uint32_t kUnfilled = UINT32_MAX;

}  // namespace

Error into_moved() {
  return Error(ErrorCode::kOther,
               "A storage in `into` was resized or moved while it was being "
               "written. Wait for a transfer to end before changing its tensors.");
}

IncomingMessage::IncomingMessage(std::string head) : head_(std::move(head)) {
  Reader in(head_);
  tag = in.text();
  require(tag.size() <= kMaxTag, "a tag is too long");
  manifest = Manifest::decode(in);
  locations_ = in.array<uint64_t>();
  require(locations_.size() == manifest.tensors.size(), "a tensor has no place");
  destinations_.resize(locations_.size());
  blocks.resize(locations_.size());
  own_.resize(locations_.size(), true);

  for (size_t i = 0; i < locations_.size(); ++i) {
    uint64_t bytes = manifest.tensors[i].size;
    size += bytes;
    from_gpu |= manifest.tensors[i].device != kHost;
    if (locations_[i] == kLocationInline) {
      destinations_[i] = Region({in.take(bytes).data(), bytes});
    } else {
      require(bytes > 0, "an empty tensor is on offer");
      offered_size += bytes;
    }
  }
  require(in.rest().empty(), "a head has stray bytes");
}

void IncomingMessage::bind(Payload* into, OutputLocation where) {
  into_ = nullptr;
  outputs.reset();
  pairs.clear();
  filled_by_.clear();
  clashes_.clear();
  output_numbers_.clear();
  const bool all_own =
      !into && (where == OutputLocation::kHost || (where == OutputLocation::kAsSent && !from_gpu));
  own_.assign(locations_.size(), all_own);
  if (all_own) return;

  if (into) {
    pairs = pair_up(manifest, into->manifest);
    into_ = into;
    filled_by_.resize(into->regions.size(), kUnfilled);
  }
  for (uint32_t i = 0; i < pairs.size(); ++i) {
    size_t target = target_of(pairs[i]);
    if (!into->regions[target].hold()) {
      throw Error(ErrorCode::kBadValue, "into", into->manifest.path_to(pairs[i].into_node),
                  " lost its memory while the call was waiting: its storage was resized. "
                  "Nothing was written.");
    }
    if (filled_by_[target] == kUnfilled) filled_by_[target] = i;
    if (source_of(pairs[filled_by_[target]]) != source_of(pairs[i])) clashes_.push_back(i);
  }
  // Beside `into`, a tensor can be a long leaf's bytes, or an attribute of a container.
  for (size_t index = 0, pair = 0; index < manifest.nodes.size(); ++index) {
    const Node& node = manifest.nodes[index];
    if (pair < pairs.size() && pairs[pair].message_node == index) {
      ++pair;
    } else if (node.has_tensor()) {
      const bool to_gpu = where == OutputLocation::kAsSent
                              ? manifest.tensors[node.value].device != kHost
                              : where == OutputLocation::kGpu;
      if (to_gpu && node.kind == Kind::kTensor && node.library != Library::kNumpy) {
        output_numbers_.emplace(std::pair(node.value, node.library), output_numbers_.size());
      } else {
        own_[node.value] = true;
      }
    }
  }
}

std::optional<size_t> IncomingMessage::output_of(const Node& node) const {
  auto found = output_numbers_.find({node.value, node.library});
  return found == output_numbers_.end() ? std::nullopt : std::optional(found->second);
}

std::vector<OutputSpec> IncomingMessage::output_specs() const {
  std::vector<OutputSpec> specs(output_numbers_.size());
  for (const auto& [key, number] : output_numbers_) {
    const TensorSpec& spec = manifest.tensors[key.first];
    const std::span<const int64_t> shape = manifest.shape(spec);
    specs[number] = {key.second,
                     std::string(manifest.view(spec.dtype)),
                     {shape.begin(), shape.end()},
                     spec.size};
  }
  return specs;
}

Region IncomingMessage::new_block(size_t tensor) {
  blocks[tensor] = pool::allocate(manifest.tensors[tensor].size);
  return Region({blocks[tensor].get(), manifest.tensors[tensor].size});
}

void IncomingMessage::choose_destinations(bool allow_in_place) {
  clear_destinations();
  // Whether a clash is harmless shows only in the bytes, and a Mismatch must write nothing.
  if (clashes_.empty() && allow_in_place) {
    in_place_ = into_;
    bool to_gpu = !output_numbers_.empty();
    for (size_t target = 0; target < filled_by_.size(); ++target) {
      const Region& region = into_->regions[target];
      size_t source = source_of(pairs[filled_by_[target]]);
      bool as_it_is = !flip(source, into_->manifest.tensors[target].signs).signs;
      to_gpu |= region.on_gpu();
      if (locations_[source] != kLocationInline && !own_[source] && as_it_is && !region.on_gpu()) {
        destinations_[source] = region;
      }
    }
    if (to_gpu) choose_gpu_destinations();
  }
  for (size_t i = 0; i < locations_.size(); ++i) {
    if (locations_[i] != kLocationInline && destinations_[i].view.size == 0)
      destinations_[i] = new_block(i);
  }
}

void IncomingMessage::choose_gpu_destinations() {
  std::vector<size_t> destinations(own_.begin(), own_.end());
  for (uint32_t pair : filled_by_) ++destinations[source_of(pairs[pair])];
  for (const auto& [key, number] : output_numbers_) ++destinations[key.first];

  auto land = [&](size_t tensor, const Region& region, uint32_t signs) {
    if (locations_[tensor] == kLocationInline || destinations[tensor] > 1) return;
    if (!region.on_gpu() || flip(tensor, signs).signs) return;
    destinations_[tensor] = region;
    in_place_ = true;
  };
  for (size_t target = 0; target < filled_by_.size(); ++target) {
    land(source_of(pairs[filled_by_[target]]), into_->regions[target],
         into_->manifest.tensors[target].signs);
  }
  for (const auto& [key, number] : output_numbers_) {
    land(key.first, outputs->regions[number], 0);
  }
}

void IncomingMessage::clear_destinations() {
  in_place_ = false;
  read_ = Read::kNothing;
  for (size_t i = 0; i < locations_.size(); ++i) {
    if (locations_[i] != kLocationInline) destinations_[i] = {};
    blocks[i] = {};
  }
}

void IncomingMessage::keep_copies(std::vector<Placement>& placements) {
  for (size_t i = 0; i < locations_.size(); ++i) {
    if (locations_[i] == kLocationInline || blocks[i] || destinations_[i].on_gpu()) continue;
    pool::Block copy = pool::allocate(destinations_[i].view.size);
    placements.push_back(
        {destinations_[i], {{Region({copy.get(), destinations_[i].view.size}), {}}}});
    blocks[i] = std::move(copy);
  }
}

void IncomingMessage::copy_to_blocks(const Download& download) {
  std::vector<pool::Block> copies(locations_.size());
  for (size_t i = 0; i < locations_.size(); ++i) {
    if (locations_[i] == kLocationInline) continue;
    if ((copies[i] = blocks[i])) continue;
    const Region& from = destinations_[i];
    std::byte* to = (copies[i] = pool::allocate(from.view.size)).get();
    if (from.intact()) from.on_gpu() ? download(from, to) : pack(from.view, 0, from.view.size, to);
    if (!from.intact()) throw into_moved();
  }
  blocks = std::move(copies);
  for (size_t i = 0; i < locations_.size(); ++i) {
    if (!blocks[i]) continue;
    destinations_[i] = Region({blocks[i].get(), manifest.tensors[i].size});
    if (own_[i]) manifest.tensors[i].signs = 0;  // placing has applied them
  }
  in_place_ = flips_in_place_ = false;
  bind(nullptr, OutputLocation::kHost);
}

bool IncomingMessage::destinations_intact() const {
  return std::ranges::all_of(destinations_, &Region::intact);
}

bool IncomingMessage::needs_lease() const {
  for (size_t i = 0; i < locations_.size(); ++i) {
    if (locations_[i] != kLocationInline && needs_lease(i)) return true;
  }
  return false;
}

bool IncomingMessage::needs_lease(size_t tensor) const {
  return manifest.tensors[tensor].device != kHost || destinations_[tensor].on_gpu() ||
         locations_[tensor] == kLocationFenced;
}

bool IncomingMessage::is_unread(size_t tensor) const {
  return locations_[tensor] != kLocationInline && read_ != Read::kAll && !needs_lease(tensor);
}

bool IncomingMessage::is_direct(size_t tensor) const {
  const View& view = destinations_[tensor].view;
  return locations_[tensor] != kLocationOffered && is_unread(tensor) && view.contiguous() &&
         view.size >= kSmallestDirectRead;
}

std::vector<DirectCopy::Read> IncomingMessage::direct_reads() const {
  std::vector<DirectCopy::Read> reads;
  for (size_t i = 0; i < locations_.size(); ++i) {
    if (is_direct(i)) reads.push_back({locations_[i], destinations_[i]});
  }
  return reads;
}

std::vector<IncomingMessage::Offered> IncomingMessage::offered() const {
  std::vector<Offered> offered;
  for (size_t i = 0; i < locations_.size(); ++i) {
    if (locations_[i] == kLocationInline) continue;
    const TensorSpec& spec = manifest.tensors[i];
    offered.push_back({i, &destinations_[i], spec.device, spec.pinned_by, needs_lease(i)});
  }
  return offered;
}

std::string IncomingMessage::path_of(size_t tensor) const {
  auto node = std::ranges::find_if(
      manifest.nodes, [&](const Node& node) { return node.has_tensor() && node.value == tensor; });
  return node == manifest.nodes.end() ? "" : manifest.path_to(node - manifest.nodes.begin());
}

std::pair<std::string, Cursor> IncomingMessage::pull(bool after_direct_copy) const {
  std::string bits = no_bits();
  std::vector<Region> regions;
  for (size_t i = 0; i < locations_.size(); ++i) {
    if (!is_unread(i) || (after_direct_copy && is_direct(i))) continue;
    bits[i / 8] |= 1 << i % 8;
    regions.push_back(destinations_[i]);
  }
  return {std::move(bits), Cursor(Cursor::Role::kSink, std::move(regions))};
}

SignFlip IncomingMessage::flip(size_t tensor, uint32_t target_signs) const {
  const TensorSpec& spec = manifest.tensors[tensor];
  if (spec.signs == target_signs) return {};
  return {uint8_t(spec.signs ^ target_signs), spec.itemsize,
          manifest.view(spec.dtype).starts_with("complex")};
}

void IncomingMessage::check_clashes() const {
  for (uint32_t clash : clashes_) {
    const Pair &second = pairs[clash], &first = pairs[filled_by_[target_of(second)]];
    size_t a = source_of(first), b = source_of(second);
    if (manifest.tensors[a].signs != manifest.tensors[b].signs ||
        std::memcmp(destinations_[a].view.data, destinations_[b].view.data,
                    destinations_[a].view.size)) {
      throw Error(ErrorCode::kMismatch, "into", into_->manifest.path_to(first.into_node),
                  " and into", into_->manifest.path_to(second.into_node),
                  " are the same memory, but the message has different values for them. "
                  "Nothing was written.");
    }
  }
}

std::vector<Placement> IncomingMessage::place() {
  check_clashes();
  std::vector<Placement> later;
  std::unordered_map<size_t, size_t> placement_of;

  auto add = [&](size_t tensor, Region region, uint32_t signs) {
    const Region& from = destinations_[tensor];
    Placement::Target target{std::move(region), flip(tensor, signs)};
    bool in_place = target.region.view.data == from.view.data;
    if (in_place && !target.flip.signs) return;
    if (locations_[tensor] == kLocationInline) {
      if (!tx::place(from, target, 0, from.view.size)) throw into_moved();
      return;
    }
    flips_in_place_ |= in_place;
    auto [entry, first] = placement_of.emplace(tensor, later.size());
    if (first) later.push_back({from, {}});
    auto& targets = later[entry->second].targets;
    targets.insert(in_place ? targets.end() : targets.begin(), std::move(target));
  };

  // Signs are flipped on the host, in a block on the way.
  auto upload = [&](size_t tensor, Region region, uint32_t signs) {
    Region from = destinations_[tensor];
    if (from.on_gpu() || from.view.size == 0) return;
    if (signs || manifest.tensors[tensor].signs) {
      from = Region({flipped_.emplace_back(pool::allocate(from.view.size)).get(), from.view.size});
      add(tensor, from, signs);
    }
    uploads_.from.push_back(std::move(from));
    uploads_.to.push_back(std::move(region));
  };

  flips_in_place_ = false;
  uploads_ = {};
  flipped_.clear();

  for (size_t i = 0; i < locations_.size(); ++i) {
    if (own_[i]) add(i, locations_[i] == kLocationInline ? new_block(i) : destinations_[i], 0);
  }
  for (const auto& [key, number] : output_numbers_) {
    upload(key.first, outputs->regions[number], 0);
  }
  for (size_t target = 0; target < filled_by_.size(); ++target) {
    const size_t source = source_of(pairs[filled_by_[target]]);
    const Region& region = into_->regions[target];
    const uint32_t signs = into_->manifest.tensors[target].signs;
    region.on_gpu() ? upload(source, region, signs) : add(source, region, signs);
  }
  return later;
}

}  // namespace tx
