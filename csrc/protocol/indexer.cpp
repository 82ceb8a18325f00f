#include "protocol/indexer.h"

#include <algorithm>
#include <numeric>

namespace tx {
namespace {

constexpr int64_t kLargestResult = int64_t(1) << 48;  // in bytes
constexpr size_t kLongestList = 1 << 24;

template <class... Parts>
[[noreturn]] void refuse_index(const Parts&... problem) {
  throw Error(ErrorCode::kMismatch, problem...);
}

int64_t checked(int64_t index, int64_t extent, size_t axis) {
  if (index < -extent || index >= extent) {
    refuse_index("has the index ", index, ", but axis ", axis, " has ", extent);
  }
  return index < 0 ? index + extent : index;
}

void check_no_repeats(std::vector<int64_t> list) {
  std::ranges::sort(list);
  if (const auto repeated = std::ranges::adjacent_find(list); repeated != list.end()) {
    refuse_index("has the index ", *repeated, " twice, so it cannot be written");
  }
}

void check_result(std::span<const int64_t> shape, size_t itemsize) {
  if (shape.size() > kMaxRank) refuse_index("gives over ", kMaxRank, " axes");
  int64_t size = std::max<size_t>(itemsize, 1);
  for (int64_t extent : shape) {
    if (extent > 0 && (__builtin_mul_overflow(size, extent, &size) || size > kLargestResult)) {
      refuse_index("gives over ", kLargestResult, " bytes");
    }
  }
}

}  // namespace

IndexArray IndexArray::parse(std::string_view packed) {
  Reader in(packed);
  const auto rank = in.get<uint64_t>();
  require(rank > 0 && rank <= kMaxRank, "an index array's rank is out of range");
  std::vector<int64_t> shape(rank);
  uint64_t size = sizeof(int64_t);
  for (int64_t& extent : shape) {
    require((extent = in.get<int64_t>()) >= 0 && !__builtin_mul_overflow(size, extent, &size),
            "an index array's shape overflows");
  }
  require(size == in.rest().size(), "an index array does not fit its shape");
  return {std::move(shape), in.rest()};
}

Layout Layout::of(const View& view, size_t itemsize, std::span<const int64_t> shape) {
  Layout layout{std::vector<Axis>(shape.size())};
  auto merged = view.axes.rbegin();
  uint64_t slab = 1;  // the packed size of a step along `merged`
  uint64_t step = itemsize;
  for (size_t i = shape.size(); i-- > 0; step *= shape[i]) {
    if (step >= view.size || shape[i] == 1 || view.contiguous()) {
      layout.axes[i] = {shape[i], step < view.size ? int64_t(step) : 0};
      continue;
    }
    for (; step >= slab * merged->extent; ++merged) slab *= merged->extent;
    if (!merged->indices || merged->extent == shape[i]) {
      layout.axes[i] = {shape[i], int64_t(uint64_t(merged->stride) * (step / slab)),
                        merged->indices};
      continue;
    }
    if (step == slab) {
      Group& group = layout.groups.emplace_back(Group{*merged, {}});
      for (int64_t extent : shape) group.positions.emplace_back(extent, 0);
    }
    layout.groups.back().positions[i].stride = step / slab;
    layout.axes[i] = {shape[i], 0};
  }
  return layout;
}

Indexer::Result Indexer::apply(const View& view, size_t itemsize, std::span<const int64_t> shape,
                               std::string_view subscripts,
                               std::span<const std::string_view> arrays) {
  std::vector<Subscript> index;
  for (Reader in(subscripts); !in.rest().empty();) index.push_back(in.get<Subscript>());
  if (view.index_lists && view.index_lists != lists_) lists_->borrowed.push_back(view.index_lists);

  const Layout layout = Layout::of(view, itemsize, shape);
  Picked picked = pick(layout.axes, index, arrays);
  check_result(picked.shape, itemsize);
  if (!layout.groups.empty()) add_groups(picked, layout.groups, index, arrays);
  View part(view.data + picked.offset, itemsize, picked.axes);
  if (std::ranges::any_of(part.axes, &Axis::indices)) part.index_lists = lists_;
  return {std::move(part), std::move(picked.shape)};
}

Indexer::Picked Indexer::pick(std::span<const Axis> axes, std::span<const Subscript> index,
                              std::span<const std::string_view> arrays) {
  using Kind = Subscript::Kind;
  const size_t used =
      std::ranges::count_if(index, [](const Subscript& one) { return one.kind >= Kind::kInteger; });
  if (used > axes.size()) refuse_index("indexes ", used, " axes, but the tensor has ", axes.size());

  Picked picked;
  auto& [offset, result, shape] = picked;
  std::optional<size_t> listed;  // the array's position in `result`
  std::vector<int64_t> array_shape;
  size_t axis = 0, skipped = axes.size() - used;
  // Beside an array, NumPy counts ints as arrays too. If anything else lies between two of those,
  // the array's dimensions come first in the result.
  size_t separate_arrays = 0;
  bool after_array = false;
  for (const Subscript& one : index) {
    const bool is_array = one.kind == Kind::kInteger || one.kind == Kind::kArray;
    separate_arrays += is_array && !after_array;
    after_array = is_array;
    if (one.kind == Kind::kNewAxis) {
      result.emplace_back(1, 0);
    } else if (one.kind < Kind::kInteger) {
      for (; skipped > 0; --skipped) result.push_back(axes[axis++]);
    } else if (const Axis& whole = axes[axis++]; one.kind == Kind::kInteger) {
      offset += whole.offset_of(checked(one.start, whole.extent, axis - 1));
    } else if (one.kind == Kind::kArray) {
      require(!listed && uint64_t(one.start) < arrays.size(), "an index array is out of place");
      const IndexArray array = IndexArray::parse(arrays[one.start]);
      array_shape = array.shape;
      listed = result.size();
      result.push_back(take(whole, steps_of(array.indices, whole.extent, axis - 1), offset));
    } else {
      result.push_back(take(whole, steps_of(one, whole.extent), offset));
    }
  }
  result.insert(result.end(), axes.begin() + axis, axes.end());
  if (listed && separate_arrays > 1) {
    std::rotate(result.begin(), result.begin() + *listed, result.begin() + *listed + 1);
    listed = 0;
  }
  for (size_t i = 0; i < result.size(); ++i) {
    i == listed ? void(shape.insert(shape.end(), array_shape.begin(), array_shape.end()))
                : shape.push_back(result[i].extent);
  }
  return picked;
}

// Replaces the axes up to the last that steps through a group with one list of their offsets.
void Indexer::add_groups(Picked& picked, std::span<const Layout::Group> groups,
                         std::span<const Subscript> index,
                         std::span<const std::string_view> arrays) {
  if (std::ranges::count(picked.shape, 0)) return;
  std::vector<Picked> positions;
  size_t rank = 0, count = 1;
  for (const Layout::Group& group : groups) {
    const std::vector<Axis>& axes =
        positions.emplace_back(pick(group.positions, index, arrays)).axes;
    for (size_t i = rank; i < axes.size(); ++i) rank = axes[i].stride ? i + 1 : rank;
  }
  for (size_t i = 0; i < rank; ++i) count *= picked.axes[i].extent;
  if (count > kLongestList) refuse_index("picks over ", kLongestList, " pieces of a part");

  std::vector<int64_t>& offsets = lists_->own.emplace_back(count);
  for (size_t step = 0; step < count; ++step) {
    offsets[step] = offset_of(picked.axes.data(), rank, step);
    for (size_t i = 0; i < groups.size(); ++i) {
      offsets[step] += groups[i].list.offset_of(positions[i].offset +
                                                offset_of(positions[i].axes.data(), rank, step));
    }
  }
  // The stride is the largest that divides them, so that a copy can tell how they are aligned.
  const int64_t stride = std::max<int64_t>(
      std::reduce(offsets.begin(), offsets.end(), int64_t(0), std::gcd<int64_t, int64_t>), 1);
  for (int64_t& offset : offsets) offset /= stride;
  picked.axes.erase(picked.axes.begin(), picked.axes.begin() + rank);
  picked.axes.emplace(picked.axes.begin(), count, stride, offsets.data());
}

// This follows Python's slice.indices() and range().
Indexer::Steps Indexer::steps_of(const Subscript& slice, int64_t extent) {
  require(slice.step != 0 && slice.step != INT64_MIN, "a step is out of range");
  const int64_t lowest = slice.step < 0 ? -1 : 0;
  auto clamp = [&](int64_t end) {
    return std::clamp(end < 0 ? end + extent : end, lowest, extent + lowest);
  };
  const int64_t start = clamp(slice.start), stop = clamp(slice.stop);
  const int64_t length = slice.step < 0 ? start - stop : stop - start;
  return {length > 0 ? (length - 1) / std::abs(slice.step) + 1 : 0, start, slice.step};
}

// Indices that are evenly spaced need no list.
Indexer::Steps Indexer::steps_of(std::string_view indices, int64_t extent, size_t axis) {
  if (const auto known = known_.find({extent, indices}); known != known_.end())
    return known->second;
  std::vector<int64_t> list(indices.size() / sizeof(int64_t));
  Reader in(indices);
  for (int64_t& index : list) index = checked(in.get<int64_t>(), extent, axis);
  if (for_targets_) check_no_repeats(list);

  Steps steps{int64_t(list.size()), list.empty() ? 0 : list[0]};
  if (list.size() > 1) steps.step = list[1] - list[0];
  auto is_uneven = [&](int64_t a, int64_t b) { return b - a != steps.step; };
  if (std::ranges::adjacent_find(list, is_uneven) != list.end()) {
    steps.list = lists_->own.emplace_back(std::move(list)).data();
  }
  return known_[{extent, indices}] = steps;
}

// Returns the axis that has only those steps, and adds its start to `offset`.
Axis Indexer::take(const Axis& axis, Steps steps, int64_t& offset) {
  if (steps.count == 0) return {0, 0};
  if (steps.count == 1) steps.step = 1;
  if (!axis.indices) {
    if (steps.list) return {steps.count, axis.stride, steps.list};
    offset += steps.first * axis.stride;
    return {steps.count, steps.step * axis.stride};
  }
  if (!steps.list && steps.step == 1) return {steps.count, axis.stride, axis.indices + steps.first};
  std::vector<int64_t>& list = lists_->own.emplace_back(steps.count);
  for (int64_t i = 0; i < steps.count; ++i) {
    list[i] = axis.indices[steps.list ? steps.list[i] : steps.first + i * steps.step];
  }
  return {steps.count, axis.stride, list.data()};
}

}  // namespace tx
