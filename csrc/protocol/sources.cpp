#include "protocol/sources.h"

#include <algorithm>

#include "protocol/wire.h"

namespace tx {
namespace {

constexpr int64_t kNoList = -1;

struct SourceRecord {
  uint32_t tensor;
  uint16_t rank;  // its axes follow those of the previous record
  uint16_t share;
  uint64_t segment;  // 0 if it is in none
  uint64_t offset;   // of View::data in the segment
  shared::Range block;
};

struct AxisRecord {
  int64_t extent, stride;
  int64_t list;  // the position of its first index, or kNoList
};

std::vector<Axis> read_axes(Reader& in, size_t rank, uint64_t size,
                            const std::vector<int64_t>& indices) {
  require(rank <= kMaxRank + 1, "a layout has too many axes");
  std::vector<Axis> axes;
  for (size_t i = 0; i < rank; ++i) {
    const auto [extent, stride, list] = in.get<AxisRecord>();
    require(extent > 0 && size % extent == 0, "a layout does not fit its tensor");
    require(list == kNoList ||
                (uint64_t(list) < indices.size() && uint64_t(extent) <= indices.size() - list),
            "an index list is out of range");
    size /= extent;
    axes.emplace_back(extent, stride, list == kNoList ? nullptr : &indices[list]);
  }
  require(axes.empty() || (size == 1 && axes.back().stride == 1 && !axes.back().indices),
          "a layout does not fit its tensor");
  return axes;
}

// Returns the address of the view's `data` in the mapping, once all of it is known to be in its
// block.
std::byte* map_into(const shared::Segment& segment, const SourceRecord& record, const View& view) {
  const uint64_t offset = record.block.offset, size = record.block.size;
  __int128 low = record.offset, high = low + (view.contiguous() ? view.size : 1);
  bool fits =
      record.offset < segment.size() && offset < segment.size() && size <= segment.size() - offset;
  for (const Axis& axis : view.axes) {
    const auto [lowest, highest] = reach_of(axis);
    const __int128 a = __int128(lowest) * axis.stride, b = __int128(highest) * axis.stride;
    fits &= std::max({a, b, -a, -b}) <= __int128(segment.size());
    if (!fits) break;
    low += std::min(a, b);
    high += std::max(a, b);
  }
  require(fits && low >= offset && high <= __int128(offset) + size, "a tensor leaves its block");
  return segment.data() + record.offset;
}

// Whether the node's library can make a tensor over this memory.
bool can_wrap(const Node& node, const Manifest& manifest, const View& view) {
  const TensorSpec& spec = manifest.tensors[node.value];
  if (node.kind != Kind::kTensor || spec.signs || std::ranges::any_of(view.axes, &Axis::indices)) {
    return false;
  }
  // Each axis of the view has to be made of whole dimensions, and its runs of whole elements.
  const std::span<const int64_t> shape = manifest.shape(spec);
  auto dimension = shape.rbegin();
  for (auto axis = view.axes.rbegin(); axis != view.axes.rend(); ++axis) {
    int64_t extent = axis == view.axes.rbegin() ? spec.itemsize : 1;
    while (extent < axis->extent && dimension != shape.rend()) extent *= *dimension++;
    const bool suits_torch = axis == view.axes.rbegin() ||
                             (axis->stride >= 0 && axis->stride % int64_t(spec.itemsize) == 0);
    if (extent != axis->extent || (node.library == Library::kTorch && !suits_torch)) return false;
  }
  return node.library == Library::kNumpy || node.library == Library::kTorch;
}

}  // namespace

void SourceWriter::add(size_t tensor, const View& view, const shared::Location* location,
                       bool share) {
  SourceRecord record{uint32_t(tensor), uint16_t(view.axes.size()), false, 0, 0, {}};
  if (location) {
    record.share = share;
    record.segment = location->segment->id();
    record.offset = view.data - location->segment->data();
    record.block = location->block;
  }
  Writer(records_).put(record);
  for (const auto& [extent, stride, indices] : view.axes) {
    int64_t position = kNoList;
    if (indices) {
      const auto [list, is_new] = lists_.try_emplace({indices, extent}, indices_.size());
      if (is_new) indices_.insert(indices_.end(), indices, indices + extent);
      position = list->second;
    }
    Writer(axes_).put(AxisRecord{extent, stride, position});
  }
}

void SourceWriter::append_to(std::string& head) const {
  if (!records_.empty()) Writer(head).text(records_).text(axes_).array(indices_);
}

std::vector<Source> read_sources(Reader& in, const Manifest& manifest,
                                 std::span<const uint64_t> locations,
                                 const FindSegment& find_segment) {
  const std::vector<SourceRecord> records = in.array<SourceRecord>();
  Reader axes(in.text());
  const auto indices = std::make_shared<const std::vector<int64_t>>(in.array<int64_t>());
  std::vector<Source> sources(locations.size());
  for (const SourceRecord& record : records) {
    require(record.tensor < sources.size() && locations[record.tensor] != kLocationInline &&
                sources[record.tensor].view.size == 0 &&
                manifest.tensors[record.tensor].device == kHost,
            "a source is not of an offered tensor");
    auto& [view, segment, block, share] = sources[record.tensor];
    view = {reinterpret_cast<void*>(locations[record.tensor]),
            manifest.tensors[record.tensor].size};
    view.axes = read_axes(axes, record.rank, view.size, *indices);
    view.index_lists = indices;
    if (record.segment == 0 || !find_segment) continue;
    share = record.share;
    block = record.block;
    if ((segment = find_segment(record.segment))) view.data = map_into(*segment, record, view);
  }
  // A codec validates the attributes of a container with a signature, such as the indices of a
  // sparse tensor. The sender must not be able to change those afterwards.
  uint32_t attributes_end = 0;
  for (uint32_t index = 0; index < manifest.nodes.size(); ++index) {
    const Node& node = manifest.nodes[index];
    if (!manifest.signature_of(index).empty()) {
      attributes_end = std::max(attributes_end, manifest.nodes[index + 3].end);
    }
    Source* source = node.has_tensor() ? &sources[node.value] : nullptr;
    if (source && source->share) {
      source->share = index >= attributes_end && can_wrap(node, manifest, source->view);
    }
  }
  return sources;
}

}  // namespace tx
