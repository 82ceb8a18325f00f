#include "transport/common/cuda/stream.h"

#include <algorithm>
#include <map>

#include "memory/mappings.h"
#include "transport/transport.h"

namespace tx::cuda {
namespace {

constexpr const char* kPtx =
#include "transport/common/cuda/gather.ptx.inc"
    ;

// Below this size, a cuMemcpyAsync call costs more than copying the bytes in the gather kernel.
constexpr size_t kSmallestEngineCopy = 64 * KiB;
constexpr size_t kTableBytes = 256 * KiB;  // holds about 5,000 tensors, or 32,000 indices
constexpr size_t kWidestUnit = 16;
constexpr size_t kScratchSize = kHostBounceSize + kWidestUnit;

bool uses_copy_engine(const StagedPiece& piece, size_t pieces) {
  const bool worth_a_call = piece.size >= kSmallestEngineCopy || pieces == 1;
  return !piece.region->on_gpu() || (piece.region->view.contiguous() && worth_a_call);
}

uint32_t unit_of(const kernel::Piece& piece, std::span<const Axis> axes) {
  uint64_t bits = kWidestUnit | piece.tensor | piece.packed | piece.position | piece.size;
  for (const Axis& axis : axes) bits |= &axis == &axes.back() ? axis.extent : axis.stride;
  return bits & -bits;
}

// The table of one launch: a row for each piece, their axes, and the parts of the index lists that
// they use.
class Table {
 public:
  // Returns false, and adds nothing, if the table is too full for the piece.
  bool add(const StagedPiece& piece, int64_t shift) {
    const View& view = piece.region->view;
    std::vector<Window> windows(view.axes.size());
    size_t size = bytes() + sizeof(kernel::Piece) + view.axes.size() * sizeof(Axis);
    for (size_t i = view.axes.size(), slab = 1; i-- > 0; slab *= view.axes[i].extent) {
      if (!view.axes[i].indices) continue;
      windows[i] =
          window_of(view.axes[i], piece.position / slab, (piece.position + piece.size - 1) / slab);
      size += lists_.contains(windows[i]) ? 0 : windows[i].second * sizeof(int64_t);
    }
    if (size > kTableBytes) return false;

    kernel::Piece& row = rows_.emplace_back(
        kernel::Piece{reinterpret_cast<uintptr_t>(view.data), piece.packed + shift, piece.position,
                      piece.size, tiles_, uint32_t(axes_.size()), uint32_t(view.axes.size()), 0});
    row.unit = unit_of(row, view.axes);
    tiles_ += (piece.size + kernel::kTileBytes - 1) / kernel::kTileBytes;
    for (size_t i = 0; i < view.axes.size(); ++i) {
      if (const auto [first, count] = windows[i]; first) {
        const auto [list, is_new] = lists_.try_emplace(windows[i], indices_.size());
        if (is_new) indices_.insert(indices_.end(), first, first + count);
        list_starts_.emplace_back(axes_.size(), list->second - (first - view.axes[i].indices));
      }
      axes_.push_back(view.axes[i]);
    }
    return true;
  }

  // Writes the table as it is to be at `address`, and returns the job for it.
  kernel::Job write(std::byte* to, Address address, Direction direction) {
    const Address axes = address + std::span(rows_).size_bytes();
    const Address indices = axes + std::span(axes_).size_bytes();
    for (const auto& [axis, start] : list_starts_) {
      axes_[axis].indices = reinterpret_cast<const int64_t*>(indices + start * sizeof(int64_t));
    }
    to = std::ranges::copy(std::as_bytes(std::span(rows_)), to).out;
    to = std::ranges::copy(std::as_bytes(std::span(axes_)), to).out;
    std::ranges::copy(std::as_bytes(std::span(indices_)), to);
    return {reinterpret_cast<const kernel::Piece*>(address), reinterpret_cast<const Axis*>(axes),
            uint32_t(rows_.size()), direction == Direction::kUnpack};
  }

  size_t bytes() const {
    return std::span(rows_).size_bytes() + std::span(axes_).size_bytes() +
           std::span(indices_).size_bytes();
  }
  uint32_t tiles() const { return tiles_; }

 private:
  using Window = std::pair<const int64_t*, size_t>;

  // The steps count on through the outer axes, so they may wrap around.
  static Window window_of(const Axis& axis, size_t first_step, size_t last_step) {
    if (first_step / axis.extent != last_step / axis.extent) return {axis.indices, axis.extent};
    return {axis.indices + first_step % axis.extent, last_step - first_step + 1};
  }

  std::vector<kernel::Piece> rows_;
  std::vector<Axis> axes_;
  std::vector<int64_t> indices_;
  std::map<Window, int64_t> lists_;  // their positions in `indices_`
  // For each indexed axis, where in `indices_` the whole of its list would start.
  std::vector<std::pair<size_t, int64_t>> list_starts_;
  uint32_t tiles_ = 0;
};

}  // namespace

struct Stream::Kernel {
  explicit Kernel(const ContextPtr& context)
      : module(load_module(context, kPtx)), table(allocate(context, kTableBytes)) {
    TX_CUDA(cuModuleGetFunction, &function, module.get(), "tx_gather");
  }

  const Owned<Handle> module;
  const Owned<Address> table;
  // Where the table is built. It is not pinned, so the driver has read it by the time that
  // cuMemcpyAsync returns, and it can be overwritten at once.
  const std::shared_ptr<std::byte> host_table = map_pages(kTableBytes);
  Handle function;
};

Stream::Stream(int device) : context_(Context::of(device)), stream_(make_stream(context_)) {}

Stream::Needs Stream::needs_of(std::span<const StagedPiece> pieces, bool packed_on_host) {
  auto is_simple = [&](const StagedPiece& piece) { return uses_copy_engine(piece, pieces.size()); };
  if (std::ranges::all_of(pieces, is_simple)) return Needs::kNothing;
  return packed_on_host ? Needs::kKernelAndScratch : Needs::kKernel;
}

void Stream::prepare(Needs needs) {
  if (has(needs)) return;
  Context::Scope scope(*context_);
  if (!kernel_) kernel_ = std::make_shared<Kernel>(context_);
  if (needs == Needs::kKernelAndScratch) scratch_.emplace(allocate(context_, kScratchSize));
  has_ = needs;
}

void Stream::queue(EventFence& fence, const std::function<void()>& work) {
  std::lock_guard lock(mutex_);
  Context::Scope scope(*context_);
  relax_capture_mode();
  try {
    work();
    fence.add(context_, stream_.get());
  } catch (...) {
    api().cuStreamSynchronize(stream_.get());
    throw;
  }
}

void Stream::copy(uintptr_t to, uintptr_t from, size_t size) {
  TX_CUDA(cuMemcpyAsync, to, from, size, stream_.get());
}

void Stream::move(std::span<const StagedPiece> pieces, Direction direction, bool packed_on_host) {
  std::vector<StagedPiece> rest;
  for (const StagedPiece& piece : pieces) {
    if (uses_copy_engine(piece, pieces.size())) {
      const auto tensor = reinterpret_cast<uintptr_t>(piece.region->view.data) + piece.position;
      direction == Direction::kPack ? copy(piece.packed, tensor, piece.size)
                                    : copy(tensor, piece.packed, piece.size);
    } else {
      rest.push_back(piece);
    }
  }
  if (rest.empty()) return;
  if (!packed_on_host) return launch(rest, direction, 0);

  // The kernel touches only device memory, since the host memory may not be pinned. Adding `shift`
  // to a packed address gives its place in the scratch memory, with the same alignment.
  const int64_t shift = scratch_->get() - rest.front().packed / kWidestUnit * kWidestUnit;
  if (direction == Direction::kUnpack) copy_scratch(rest, direction, shift);
  launch(rest, direction, shift);
  if (direction == Direction::kPack) copy_scratch(rest, direction, shift);
}

void Stream::copy_scratch(std::span<const StagedPiece> pieces, Direction direction, int64_t shift) {
  for (auto piece = pieces.begin(); piece != pieces.end();) {
    const uintptr_t start = piece->packed;
    size_t size = 0;
    for (; piece != pieces.end() && piece->packed == start + size; ++piece) size += piece->size;
    direction == Direction::kPack ? copy(start, start + shift, size)
                                  : copy(start + shift, start, size);
  }
}

void Stream::launch(std::span<const StagedPiece> pieces, Direction direction, int64_t shift) {
  std::vector<StagedPiece> left(pieces.rbegin(), pieces.rend());
  while (!left.empty()) {
    Table table;
    while (!left.empty()) {
      const auto [region, position, size, packed] = left.back();
      if (table.add(left.back(), shift)) {
        left.pop_back();
      } else if (table.bytes() > kTableBytes / 2) {
        break;
      } else {  // the piece has too many indices, so it is cut in two
        const size_t half = std::bit_floor(size - 1);
        left.back() = {region, position + half, size - half, packed + half};
        left.push_back({region, position, half, packed});
      }
    }
    std::byte* host_table = kernel_->host_table.get();
    kernel::Job job = table.write(host_table, kernel_->table.get(), direction);
    copy(kernel_->table.get(), reinterpret_cast<uintptr_t>(host_table), table.bytes());
    void* parameters[] = {&job};
    TX_CUDA(cuLaunchKernel, kernel_->function, table.tiles(), 1, 1, kernel::kThreads, 1, 1, 0,
            stream_.get(), parameters, nullptr);
  }
}

void pack_and_wait(const Region& from, uintptr_t to, bool to_host) {
  Stream stream(from.device);
  for (size_t done = 0; done < from.view.size; done += kHostBounceSize) {
    const StagedPiece piece{&from, done, std::min(from.view.size - done, kHostBounceSize),
                            to + done};
    stream.prepare(Stream::needs_of({&piece, 1}, to_host));
    EventFence fence;
    stream.queue(fence, [&] { stream.move({&piece, 1}, Direction::kPack, to_host); });
    fence.wait();
  }
}

bool StreamRequest::progress(Copier&) {
  if (queued_) {
    if (fence_.passed()) finish();
    return false;
  }
  if (cancelled_) throw cancelled("copy");
  try {
    return queued_ = queue(fence_);
  } catch (...) {
    fence_.wait();  // for the copies that were already queued on other streams
    throw;
  }
}

}  // namespace tx::cuda
