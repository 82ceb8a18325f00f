#include "protocol/outgoing_message.h"

#include <algorithm>

#include "protocol/wire.h"

namespace tx {

void OutgoingMessage::describe(const Payload& payload, std::string_view tag) {
  tensor_count_ = payload.regions.size();
  for (size_t i = 0; i < tensor_count_; ++i) {
    size += payload.regions[i].view.size;
    if (payload.locations[i] == kLocationInline) inline_size_ += payload.regions[i].view.size;
  }
  // Growing a long head would copy it, and fault in new pages for each copy.
  const size_t described = 2 * sizeof(uint32_t) + tag.size() + payload.manifest.encoded_size() +
                           tensor_count_ * sizeof(uint64_t);
  if (described > head.capacity()) head.reserve(described);
  Writer out(head);
  out.text(tag);
  tag_end_ = head.size();
  payload.manifest.encode(out);
  out.array(payload.locations);
  locations_at_ = head.size() - tensor_count_ * sizeof(uint64_t);
}

bool OutgoingMessage::fill(const Payload& payload, bool in_background) {
  keep_alive_ = payload.keep_alive;
  fence_ = payload.fence;
  size_t at = head.size();
  head.resize(at + inline_size_);
  for (size_t i = 0; i < tensor_count_; ++i) {
    Region region = payload.regions[i];
    if (payload.locations[i] == kLocationInline) {
      if (!(in_background ? region.hold() : region.rebase())) return false;
      pack(region.view, 0, region.view.size, reinterpret_cast<std::byte*>(&head[at]));
      at += region.view.size;
    } else {
      const bool needs_lease = region.on_gpu() || payload.locations[i] == kLocationFenced;
      offered_.push_back({i, std::move(region), needs_lease});
    }
  }
  return true;
}

void OutgoingMessage::clear() {
  head.clear();
  offered_.clear();
  keep_alive_.reset();
  fence_.reset();
  size = inline_size_ = 0;
}

bool OutgoingMessage::locate(bool on_this_host, std::set<shared::SegmentPtr>& segments) {
  SourceWriter sources;
  for (auto& [index, region, needs_lease] : offered_) {
    if (!region.hold()) return false;
    const View& view = region.view;
    const bool is_readable = on_this_host && !needs_lease;
    if (is_readable && (view.contiguous() || has_long_runs(region))) {
      uint64_t address = reinterpret_cast<uintptr_t>(view.data);
      std::memcpy(&head[locations_at_ + index * sizeof address], &address, sizeof address);
    }
    if (const auto location = is_readable ? shared::locate(view) : std::nullopt) {
      sources.add(index, view, &*location, region.share);
      segments.insert(location->segment);
    } else if (!view.contiguous() && has_long_runs(region)) {
      sources.add(index, view, nullptr, false);
    }
  }
  sources.append_to(head);
  return true;
}

bool OutgoingMessage::intact() const {
  return std::ranges::all_of(offered_, [](const Offered& one) { return one.region.intact(); });
}

bool OutgoingMessage::needs_lease() const {
  return std::ranges::any_of(offered_, &Offered::needs_lease);
}

std::vector<Region> OutgoingMessage::offered() const {
  std::vector<Region> regions;
  regions.reserve(offered_.size());
  for (const Offered& one : offered_) regions.push_back(one.region);
  return regions;
}

std::vector<Region> OutgoingMessage::offered(std::string_view bits) const {
  require(bits.size() == (offered_.size() + 7) / 8, "a lease does not fit its offer");
  std::vector<Region> selected;
  for (size_t i = 0; i < offered_.size(); ++i) {
    if (bits[i / 8] >> i % 8 & 1) selected.push_back(offered_[i].region);
  }
  return selected;
}

std::vector<Region> OutgoingMessage::select(std::string_view bits) const {
  require(bits.size() == (tensor_count_ + 7) / 8, "a pull does not fit its offer");
  std::vector<Region> selected;
  for (const auto& [index, region, needs_lease] : offered_) {
    if (!(bits[index / 8] >> index % 8 & 1)) continue;
    require(!needs_lease, "a pull of memory that needs a lease");
    selected.push_back(region);
  }
  return selected;
}

}  // namespace tx
