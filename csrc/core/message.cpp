#include "core/message.h"

#include <algorithm>
#include <unordered_map>

#include "core/wire.h"

namespace tx {
namespace {

// Below this, pinning the pages for a direct copy costs more than going through the ring.
constexpr size_t kSmallestDirectRead = 32 * KiB;
constexpr uint32_t kUnfilled = UINT32_MAX;

}  // namespace

Error into_moved() {
  return Error(Fault::kOther,
               "A storage in `into` was resized or moved while it was being "
               "written. Wait for a transfer to end before changing its tensors.");
}

Message::Message(std::string head) : head_(std::move(head)) {
  Reader in(head_);
  tag = in.text();
  require(tag.size() <= kMaxTag, "a tag is too long");
  manifest = Manifest::decode(in);
  places_ = in.array<uint64_t>();
  require(places_.size() == manifest.tensors.size(), "a tensor has no place");
  landing_.resize(places_.size());
  blocks.resize(places_.size());
  own_.resize(places_.size(), true);

  for (size_t i = 0; i < places_.size(); ++i) {
    uint64_t bytes = manifest.tensors[i].size;
    size += bytes;
    from_gpu |= manifest.tensors[i].device != kHost;
    if (places_[i] == kPlaceInline) {
      landing_[i] = Region({in.take(bytes).data(), bytes});
    } else {
      require(bytes > 0, "an empty tensor is on offer");
      offered_size += bytes;
    }
  }
  require(in.rest().empty(), "a head has stray bytes");
}

void Message::aim(Payload* into, Where where) {
  into_ = nullptr;
  outputs.reset();
  pairs.clear();
  filled_by_.clear();
  clashes_.clear();
  output_numbers_.clear();
  const bool all_own = !into && (where == Where::kHost || (where == Where::kAsSent && !from_gpu));
  own_.assign(places_.size(), all_own);
  if (all_own) return;

  if (into) {
    pairs = pair_up(manifest, into->manifest);
    into_ = into;
    filled_by_.resize(into->regions.size(), kUnfilled);
  }
  for (uint32_t i = 0; i < pairs.size(); ++i) {
    size_t target = target_of(pairs[i]);
    if (!into->regions[target].hold()) {
      throw Error(Fault::kBadValue, "into", into->manifest.path_to(pairs[i].into_node),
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
      const bool to_gpu = where == Where::kAsSent ? manifest.tensors[node.value].device != kHost
                                                  : where == Where::kGpu;
      if (to_gpu && node.kind == Kind::kTensor && node.library != Library::kNumpy) {
        output_numbers_.emplace(std::pair(node.value, node.library), output_numbers_.size());
      } else {
        own_[node.value] = true;
      }
    }
  }
}

std::optional<size_t> Message::output_of(const Node& node) const {
  auto found = output_numbers_.find({node.value, node.library});
  return found == output_numbers_.end() ? std::nullopt : std::optional(found->second);
}

std::vector<OutputSpec> Message::output_specs() const {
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

Region Message::new_block(size_t tensor) {
  blocks[tensor] = pool::allocate(manifest.tensors[tensor].size);
  return Region({blocks[tensor].get(), manifest.tensors[tensor].size});
}

void Message::prepare_landing(bool may_land_in_place) {
  forget_landing();
  // Whether a clash is harmless shows only in the bytes, and a Mismatch must write nothing.
  if (clashes_.empty() && may_land_in_place) {
    in_place_ = into_;
    bool to_gpu = !output_numbers_.empty();
    for (size_t target = 0; target < filled_by_.size(); ++target) {
      const Region& region = into_->regions[target];
      size_t source = source_of(pairs[filled_by_[target]]);
      bool as_it_is = !flip(source, into_->manifest.tensors[target].signs).signs;
      to_gpu |= region.on_gpu();
      if (places_[source] != kPlaceInline && !own_[source] && as_it_is && !region.on_gpu()) {
        landing_[source] = region;
      }
    }
    if (to_gpu) land_on_gpus();
  }
  for (size_t i = 0; i < places_.size(); ++i) {
    if (places_[i] != kPlaceInline && landing_[i].view.size == 0) landing_[i] = new_block(i);
  }
}

void Message::land_on_gpus() {
  std::vector<size_t> destinations(own_.begin(), own_.end());
  for (uint32_t pair : filled_by_) ++destinations[source_of(pairs[pair])];
  for (const auto& [key, number] : output_numbers_) ++destinations[key.first];

  auto land = [&](size_t tensor, const Region& region, uint32_t signs) {
    if (places_[tensor] == kPlaceInline || destinations[tensor] > 1) return;
    if (!region.on_gpu() || flip(tensor, signs).signs) return;
    landing_[tensor] = region;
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

void Message::forget_landing() {
  in_place_ = false;
  read_ = Read::kNothing;
  for (size_t i = 0; i < places_.size(); ++i) {
    if (places_[i] != kPlaceInline) landing_[i] = {};
    blocks[i] = {};
  }
}

void Message::keep_copies(std::vector<Placement>& placements) {
  for (size_t i = 0; i < places_.size(); ++i) {
    if (places_[i] == kPlaceInline || blocks[i] || landing_[i].on_gpu()) continue;
    pool::Block copy = pool::allocate(landing_[i].view.size);
    placements.push_back({landing_[i], {{Region({copy.get(), landing_[i].view.size}), {}}}});
    blocks[i] = std::move(copy);
  }
}

void Message::take_back(const Download& download) {
  std::vector<pool::Block> copies(places_.size());
  for (size_t i = 0; i < places_.size(); ++i) {
    if (places_[i] == kPlaceInline) continue;
    if ((copies[i] = blocks[i])) continue;
    const Region& from = landing_[i];
    std::byte* to = (copies[i] = pool::allocate(from.view.size)).get();
    if (from.intact()) from.on_gpu() ? download(from, to) : pack(from.view, 0, from.view.size, to);
    if (!from.intact()) throw into_moved();
  }
  blocks = std::move(copies);
  for (size_t i = 0; i < places_.size(); ++i) {
    if (!blocks[i]) continue;
    landing_[i] = Region({blocks[i].get(), manifest.tensors[i].size});
    if (own_[i]) manifest.tensors[i].signs = 0;  // placing has applied them
  }
  in_place_ = flips_in_place_ = false;
  aim(nullptr, Where::kHost);
}

bool Message::landing_intact() const { return std::ranges::all_of(landing_, &Region::intact); }

bool Message::needs_lease() const {
  for (size_t i = 0; i < places_.size(); ++i) {
    if (places_[i] != kPlaceInline && needs_lease(i)) return true;
  }
  return false;
}

bool Message::needs_lease(size_t tensor) const {
  return manifest.tensors[tensor].device != kHost || landing_[tensor].on_gpu() ||
         places_[tensor] == kPlaceFenced;
}

bool Message::is_unread(size_t tensor) const {
  return places_[tensor] != kPlaceInline && read_ != Read::kAll && !needs_lease(tensor);
}

bool Message::is_direct(size_t tensor) const {
  const View& view = landing_[tensor].view;
  return places_[tensor] != kPlaceOffered && is_unread(tensor) && view.contiguous() &&
         view.size >= kSmallestDirectRead;
}

std::vector<DirectCopy::Read> Message::direct_reads() const {
  std::vector<DirectCopy::Read> reads;
  for (size_t i = 0; i < places_.size(); ++i) {
    if (is_direct(i)) reads.push_back({places_[i], landing_[i]});
  }
  return reads;
}

std::vector<Message::Offered> Message::offered() const {
  std::vector<Offered> offered;
  for (size_t i = 0; i < places_.size(); ++i) {
    if (places_[i] == kPlaceInline) continue;
    const TensorSpec& spec = manifest.tensors[i];
    offered.push_back({i, &landing_[i], spec.device, spec.pinned_by, needs_lease(i)});
  }
  return offered;
}

std::string Message::path_of(size_t tensor) const {
  auto node = std::ranges::find_if(
      manifest.nodes, [&](const Node& node) { return node.has_tensor() && node.value == tensor; });
  return node == manifest.nodes.end() ? "" : manifest.path_to(node - manifest.nodes.begin());
}

std::pair<std::string, Cursor> Message::pull(bool after_direct_copy) const {
  std::string bits = no_bits();
  std::vector<Region> regions;
  for (size_t i = 0; i < places_.size(); ++i) {
    if (!is_unread(i) || (after_direct_copy && is_direct(i))) continue;
    bits[i / 8] |= 1 << i % 8;
    regions.push_back(landing_[i]);
  }
  return {std::move(bits), Cursor(Cursor::Role::kSink, std::move(regions))};
}

SignFlip Message::flip(size_t tensor, uint32_t target_signs) const {
  const TensorSpec& spec = manifest.tensors[tensor];
  if (spec.signs == target_signs) return {};
  return {uint8_t(spec.signs ^ target_signs), spec.itemsize,
          manifest.view(spec.dtype).starts_with("complex")};
}

void Message::check_clashes() const {
  for (uint32_t clash : clashes_) {
    const Pair &second = pairs[clash], &first = pairs[filled_by_[target_of(second)]];
    size_t a = source_of(first), b = source_of(second);
    if (manifest.tensors[a].signs != manifest.tensors[b].signs ||
        std::memcmp(landing_[a].view.data, landing_[b].view.data, landing_[a].view.size)) {
      throw Error(Fault::kMismatch, "into", into_->manifest.path_to(first.into_node), " and into",
                  into_->manifest.path_to(second.into_node),
                  " are the same memory, but the message has different values for them. "
                  "Nothing was written.");
    }
  }
}

std::vector<Placement> Message::place() {
  check_clashes();
  std::vector<Placement> later;
  std::unordered_map<size_t, size_t> placement_of;

  auto add = [&](size_t tensor, Region region, uint32_t signs) {
    const Region& from = landing_[tensor];
    Placement::Target target{std::move(region), flip(tensor, signs)};
    bool in_place = target.region.view.data == from.view.data;
    if (in_place && !target.flip.signs) return;
    if (places_[tensor] == kPlaceInline) {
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
    Region from = landing_[tensor];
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

  for (size_t i = 0; i < places_.size(); ++i) {
    if (own_[i]) add(i, places_[i] == kPlaceInline ? new_block(i) : landing_[i], 0);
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
