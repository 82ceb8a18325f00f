#include "transport/common/cuda/stream.h"

#include <algorithm>

#include "memory/mappings.h"
#include "transport/transport.h"

namespace tx::cuda {
namespace {

constexpr const char* kPtx =
#include "transport/common/cuda/gather.ptx.inc"
    ;

// Below this size, a cuMemcpyAsync call costs more than copying the bytes in the gather kernel.
constexpr size_t kSmallestEngineCopy = 64 * KiB;
constexpr size_t kTableBytes = 256 * KiB;  // describes about 5,000 tensors per launch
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

Owned<Handle> load_module(ContextPtr context) {
  auto load = [](Handle* module) { TX_CUDA(cuModuleLoadData, module, kPtx); };
  return {std::move(context), load, &Api::cuModuleUnload};
}

}  // namespace

struct Stream::Kernel {
  explicit Kernel(const ContextPtr& context)
      : module(load_module(context)), table(allocate(context, kTableBytes)) {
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
  while (!pieces.empty()) {
    std::vector<kernel::Piece> rows;
    std::vector<Axis> axes;
    uint32_t tiles = 0;
    auto rows_size = [&] { return rows.size() * sizeof(kernel::Piece); };
    auto table_size = [&] { return rows_size() + axes.size() * sizeof(Axis); };
    constexpr size_t kLongestRow = sizeof(kernel::Piece) + (kMaxRank + 1) * sizeof(Axis);
    for (; !pieces.empty() && table_size() + kLongestRow <= kTableBytes;
         pieces = pieces.subspan(1)) {
      const auto& [region, position, size, packed] = pieces.front();
      const View* tensor = &region->view;
      kernel::Piece& row = rows.emplace_back(
          kernel::Piece{reinterpret_cast<uintptr_t>(tensor->data), packed + shift, position, size,
                        tiles, uint32_t(axes.size()), uint32_t(tensor->axes.size()), 0});
      row.unit = unit_of(row, tensor->axes);
      axes.insert(axes.end(), tensor->axes.begin(), tensor->axes.end());
      tiles += (size + kernel::kTileBytes - 1) / kernel::kTileBytes;
    }
    std::byte* host_table = kernel_->host_table.get();
    std::ranges::copy(std::as_bytes(std::span(rows)), host_table);
    std::ranges::copy(std::as_bytes(std::span(axes)), host_table + rows_size());
    const Address table = kernel_->table.get();
    copy(table, reinterpret_cast<uintptr_t>(host_table), table_size());

    kernel::Job job{reinterpret_cast<const kernel::Piece*>(table),
                    reinterpret_cast<const Axis*>(table + rows_size()), uint32_t(rows.size()),
                    direction == Direction::kUnpack};
    void* parameters[] = {&job};
    TX_CUDA(cuLaunchKernel, kernel_->function, tiles, 1, 1, kernel::kThreads, 1, 1, 0,
            stream_.get(), parameters, nullptr);
  }
}

void download(const Region& from, std::byte* to) {
  Stream stream(from.device);
  for (size_t done = 0; done < from.view.size; done += kHostBounceSize) {
    const StagedPiece piece{&from, done, std::min(from.view.size - done, kHostBounceSize),
                            reinterpret_cast<uintptr_t>(to + done)};
    stream.prepare(Stream::needs_of({&piece, 1}, true));
    EventFence fence;
    stream.queue(fence, [&] { stream.move({&piece, 1}, Direction::kPack, true); });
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
