#include "protocol/incoming_message.h"

#include <algorithm>
#include <unordered_map>

#include "protocol/wire.h"

namespace tx {
namespace {

// Below this, pinning the pages for a direct copy costs more than going through the ring.
constexpr size_t kSmallestDirectRead = 32 * KiB;

// The region must be contiguous, and in host memory.
std::string_view bytes_at(const Region& region) {
  return {reinterpret_cast<const char*>(region.view.data), region.view.size};
}

}  // namespace

Error into_moved() {
  return Error(ErrorCode::kOther,
               "A storage in `into` was resized or moved while it was being "
               "written. Wait for a transfer to end before changing its tensors.");
}

IncomingMessage::IncomingMessage(std::string head, const FindSegment& find_segment)
    : head_(std::move(head)) {
  Reader in(head_);
  tag = in.text();
  require(tag.size() <= kMaxTag, "a tag is too long");
  require(!is_any_tag(tag), "a message has no tag");
  manifest = Manifest::decode(in);
  locations_ = in.array<uint64_t>();
  require(locations_.size() == manifest.tensors.size(), "a tensor has no location");
  destinations_.resize(locations_.size());
  blocks.resize(locations_.size());

  for (size_t i = 0; i < locations_.size(); ++i) {
    uint64_t bytes = manifest.tensors[i].size;
    size += bytes;
    from_gpu |= manifest.tensors[i].device != kHost;
    if (is_inline(i)) {
      destinations_[i] = Region({in.take(bytes).data(), bytes});
    } else {
      require(bytes > 0, "an empty tensor is on offer");
      offered_size += bytes;
    }
  }
  if (in.rest().empty()) return;
  sources_ = read_sources(in, manifest, locations_, find_segment);
  require(in.rest().empty(), "a head has stray bytes");
  is_shared_.resize(sources_.size());
  for (const Source& source : sources_) shareable_size += source.share ? source.view.size : 0;
}

const Source& IncomingMessage::source_of(size_t tensor) const {
  static const Source unknown;
  return sources_.empty() ? unknown : sources_[tensor];
}

bool IncomingMessage::lacks_a_segment() const {
  return std::ranges::any_of(sources_, [](const Source& one) { return one.share && !one.segment; });
}

const View* IncomingMessage::shared_view(size_t tensor) const {
  return !is_shared_.empty() && is_shared_[tensor] ? &sources_[tensor].view : nullptr;
}

uint64_t IncomingMessage::shared_size() const {
  uint64_t bytes = 0;
  for (size_t i = 0; i < is_shared_.size(); ++i) {
    bytes += is_shared_[i] && binding.wants_block(i) ? manifest.tensors[i].size : 0;
  }
  return bytes;
}

bool IncomingMessage::is_inline(size_t tensor) const {
  return locations_[tensor] == kLocationInline;
}

bool IncomingMessage::is_wanted(size_t tensor) const {
  return !is_inline(tensor) && destinations_[tensor].view.size > 0 && !shared_view(tensor);
}

std::string IncomingMessage::path_of(size_t tensor) const {
  auto node = std::ranges::find_if(
      manifest.nodes, [&](const Node& node) { return node.has_tensor() && node.value == tensor; });
  return node == manifest.nodes.end() ? "" : manifest.path_to(node - manifest.nodes.begin());
}

// ---- Step 1: binding ----

void IncomingMessage::bind(Payload* into, OutputLocation output_location) {
  const bool stays_on_host = output_location == OutputLocation::kAsSent && !from_gpu;
  tie_check_.reset();
  binding.bind(into, stays_on_host ? OutputLocation::kHost : output_location);
}

// ---- Step 2: destinations ----

void IncomingMessage::choose_destinations(bool allow_in_place) {
  clear_destinations();
  if (allow_in_place && !binding.conflicts().empty()) return choose_round_destinations();
  if (allow_in_place) {
    in_place_ = binding.into() != nullptr;
    binding.for_each_target([&](const Binding::Target& target) {
      if (!can_be_destination(target)) return;
      destinations_[target.tensor] = target.region;
      in_place_ = true;
    });
  }
  for (size_t i = 0; i < locations_.size(); ++i) {
    if (is_inline(i) || destinations_[i].view.size > 0) continue;
    const bool shares = source_of(i).share && binding.wants_block(i);
    destinations_[i] = shares ? hold_shared_block(i) : new_block(i);
  }
}

void IncomingMessage::choose_round_destinations() {
  if (!tie_check_) tie_check_ = std::make_unique<TieCheck>(manifest, binding);
  // Every round takes a block of the same size, so the pool gives each the same memory.
  pool::Block& block = blocks[tie_check_->round().front()];
  std::byte* next = (block = pool::allocate(tie_check_->round_size())).get();
  for (size_t tensor : tie_check_->round()) {
    if (is_inline(tensor)) continue;
    destinations_[tensor] = Region({next, manifest.tensors[tensor].size});
    next += manifest.tensors[tensor].size;
  }
  in_place_ = checking_ties_ = true;
}

std::shared_ptr<Job> IncomingMessage::digest_round() const {
  std::vector<std::string_view> tensors;
  for (size_t tensor : tie_check_->round()) tensors.push_back(bytes_at(destinations_[tensor]));
  return std::make_shared<DigestJob>(std::move(tensors));
}

void IncomingMessage::end_round(const Job& job) {
  tie_check_->end_round(static_cast<const DigestJob&>(job));
  if (tie_check_->round().empty()) binding.accept_conflicts();
  clear_destinations();
}

bool IncomingMessage::can_be_destination(const Binding::Target& target) const {
  if (is_inline(target.tensor) || binding.wants_block(target.tensor)) return false;
  if (target.signs != manifest.tensors[target.tensor].signs) return false;
  // place() copies only from the host, so a GPU destination must be the tensor's only target.
  return !target.region.on_gpu() || binding.target_count(target.tensor) == 1;
}

Region IncomingMessage::new_block(size_t tensor) {
  blocks[tensor] = pool::allocate(manifest.tensors[tensor].size);
  return Region({blocks[tensor].get(), manifest.tensors[tensor].size});
}

// The sender commits only after this, so the block is held before the sender can have dropped it.
Region IncomingMessage::hold_shared_block(size_t tensor) {
  const Source& source = sources_[tensor];
  blocks[tensor] = pool::adopt(source.view.data, source.segment->hold(source.block));
  is_shared_[tensor] = true;
  return Region(source.view);
}

// Comparing and uploading need contiguous bytes, so a strided shared tensor is copied for them.
Region IncomingMessage::packed(size_t tensor) {
  const Region& arrived = destinations_[tensor];
  if (!shared_view(tensor) || arrived.view.contiguous()) return arrived;
  const Region copy = new_temporary(arrived.view.size);
  copy_between(arrived.view, copy.view, 0, copy.view.size);
  return copy;
}

Region IncomingMessage::new_temporary(size_t size) {
  return Region({temporaries_.emplace_back(pool::allocate(size)).get(), size});
}

void IncomingMessage::clear_destinations() {
  in_place_ = checking_ties_ = copied_directly_ = false;
  is_shared_.assign(is_shared_.size(), false);
  read_ = Read::kNothing;
  for (size_t i = 0; i < locations_.size(); ++i) {
    if (!is_inline(i)) destinations_[i] = {};
    blocks[i] = {};
  }
}

bool IncomingMessage::destinations_intact() const {
  return std::ranges::all_of(destinations_, &Region::intact);
}

uint64_t IncomingMessage::wanted_size() const {
  if (!checking_ties_) return offered_size;
  uint64_t wanted = 0;
  for (size_t i : tie_check_->round()) wanted += is_inline(i) ? 0 : manifest.tensors[i].size;
  return wanted;
}

// ---- Step 3: who moves which tensor ----

bool IncomingMessage::has_bytes_to_move() const {
  return checking_ties_ || shared_size() < offered_size;
}

bool IncomingMessage::needs_lease() const {
  for (size_t i = 0; i < locations_.size(); ++i) {
    if (is_wanted(i) && needs_lease(i)) return true;
  }
  return false;
}

bool IncomingMessage::needs_lease(size_t tensor) const {
  return manifest.tensors[tensor].device != kHost || destinations_[tensor].on_gpu() ||
         locations_[tensor] == kLocationFenced;
}

std::vector<IncomingMessage::Offered> IncomingMessage::offered() const {
  static const Region nowhere;
  std::vector<Offered> offered;
  for (size_t i = 0; i < locations_.size(); ++i) {
    if (is_inline(i)) continue;
    const TensorSpec& spec = manifest.tensors[i];
    const View& source = source_of(i).view;
    offered.push_back({i, is_wanted(i) ? &destinations_[i] : &nowhere, spec.device, spec.pinned_by,
                       needs_lease(i), source.contiguous() ? nullptr : &source});
  }
  return offered;
}

bool IncomingMessage::is_unread(size_t tensor) const {
  return is_wanted(tensor) && read_ != Read::kAll && !needs_lease(tensor);
}

bool IncomingMessage::is_direct(size_t tensor, bool may_read_process) const {
  if (!is_unread(tensor)) return false;
  const View& to = destinations_[tensor].view;
  const Source& source = source_of(tensor);
  return source.segment ||
         (may_read_process && locations_[tensor] != kLocationOffered &&
          to.size >= kSmallestDirectRead && to.run_size() >= kShortestCopiedRun &&
          (source.view.contiguous() || source.view.run_size() >= kShortestDirectRun));
}

std::vector<DirectCopy::Read> IncomingMessage::direct_reads(bool may_read_process) {
  may_read_process_ = may_read_process;
  std::vector<DirectCopy::Read> reads;
  for (size_t i = 0; i < locations_.size(); ++i) {
    if (!is_direct(i, may_read_process)) continue;
    const Source& source = source_of(i);
    const View plain(reinterpret_cast<void*>(locations_[i]), manifest.tensors[i].size);
    reads.push_back({source.view.size ? source.view : plain, destinations_[i], source.segment});
  }
  return reads;
}

uint64_t IncomingMessage::note_copied() {
  copied_directly_ = true;
  uint64_t bytes = 0;
  for (size_t i = 0; i < locations_.size(); ++i) {
    if (is_direct(i, may_read_process_) && !source_of(i).segment) bytes += manifest.tensors[i].size;
  }
  return bytes;
}

std::pair<std::string, RegionStreamPtr> IncomingMessage::pull() const {
  std::string bits = empty_pull();
  std::vector<Region> regions;
  for (size_t i = 0; i < locations_.size(); ++i) {
    if (!is_unread(i) || (copied_directly_ && is_direct(i, may_read_process_))) continue;
    bits[i / 8] |= 1 << i % 8;
    regions.push_back(destinations_[i]);
  }
  return {std::move(bits), std::make_shared<RegionStream>(std::move(regions))};
}

// ---- Step 4: placing ----

// Groups the copies by their source, so that each tensor has one Placement.
class IncomingMessage::HostCopies {
 public:
  void add(size_t tensor, const Region& from, Placement::Target to, bool overwrites_source) {
    const auto [entry, is_new] = index_of_.emplace(tensor, placements.size());
    if (is_new) placements.push_back({from, {}});
    auto& targets = placements[entry->second].targets;
    targets.insert(overwrites_source ? targets.end() : targets.begin(), std::move(to));
  }

  std::vector<Placement> placements;

 private:
  std::unordered_map<size_t, size_t> index_of_;
};

std::vector<Placement> IncomingMessage::place() {
  // Conflicts that are left belong to a message that has arrived whole, in its head and in blocks.
  binding.check_conflicts(
      [&](size_t a, size_t b) { return bytes_at(packed(a)) == bytes_at(packed(b)); });
  flips_in_place_ = false;
  uploads_ = {};
  temporaries_.clear();

  HostCopies later;
  for (size_t i = 0; i < locations_.size(); ++i) {
    if (!binding.wants_block(i)) continue;
    copy_on_host({i, is_inline(i) ? new_block(i) : destinations_[i], 0}, later);
  }
  binding.for_each_target([&](const Binding::Target& target) {
    target.region.on_gpu() ? copy_to_gpu(target, later) : copy_on_host(target, later);
  });
  return std::move(later.placements);
}

void IncomingMessage::copy_on_host(const Binding::Target& target, HostCopies& later) {
  const Region& from = destinations_[target.tensor];
  Placement::Target to{target.region, flip_for(target)};
  const bool is_destination = to.region.view == from.view;
  if (is_destination && !to.flip.signs) return;
  if (is_inline(target.tensor)) {
    if (!tx::place(from, to, 0, from.view.size)) throw into_moved();
  } else {
    flips_in_place_ |= is_destination;
    later.add(target.tensor, from, std::move(to), is_destination);
  }
}

void IncomingMessage::copy_to_gpu(const Binding::Target& target, HostCopies& later) {
  Region from = packed(target.tensor);
  if (from.on_gpu() || from.view.size == 0) return;  // it arrived in place, or it is empty
  if (target.signs || manifest.tensors[target.tensor].signs) {
    // Only the host can flip signs, so the upload starts from a flipped copy.
    from = new_temporary(from.view.size);
    copy_on_host({target.tensor, from, target.signs}, later);
  }
  uploads_.from.push_back(std::move(from));
  uploads_.to.push_back(target.region);
}

SignFlip IncomingMessage::flip_for(const Binding::Target& target) const {
  const TensorSpec& spec = manifest.tensors[target.tensor];
  if (spec.signs == target.signs) return {};
  return {uint8_t(spec.signs ^ target.signs), spec.itemsize,
          manifest.view(spec.dtype).starts_with("complex")};
}

// ---- Putting back ----

void IncomingMessage::add_backup_copies(std::vector<Placement>& placements) {
  for (size_t i = 0; i < locations_.size(); ++i) {
    const Region& from = destinations_[i];
    if (is_inline(i) || blocks[i] || from.on_gpu()) continue;
    pool::Block copy = pool::allocate(from.view.size);
    placements.push_back({from, {{Region({copy.get(), from.view.size}), {}}}});
    blocks[i] = std::move(copy);
  }
}

void IncomingMessage::back_up(const Download& download) {
  std::vector<pool::Block> copies(locations_.size());
  for (size_t i = 0; i < locations_.size(); ++i) {
    if ((copies[i] = blocks[i]) || is_inline(i)) continue;
    const Region& from = destinations_[i];
    std::byte* to = (copies[i] = pool::allocate(from.view.size)).get();
    if (from.intact()) from.on_gpu() ? download(from, to) : pack(from.view, 0, from.view.size, to);
    if (!from.intact()) throw into_moved();
  }
  blocks = std::move(copies);
}

void IncomingMessage::copy_to_blocks(const Download& download) {
  back_up(download);
  for (size_t i = 0; i < locations_.size(); ++i) {
    if (is_inline(i)) blocks[i] = {};
    if (!blocks[i] || shared_view(i)) continue;
    destinations_[i] = Region({blocks[i].get(), manifest.tensors[i].size});
    if (binding.wants_block(i)) manifest.tensors[i].signs = 0;  // place() has applied them
  }
  in_place_ = flips_in_place_ = false;
  binding.clear();
}

}  // namespace tx
