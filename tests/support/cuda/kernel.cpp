// Modules, and the kernels that they can hold: the library's own, compiled for the host.
#include <type_traits>

#include "memory.h"
#include "streams.h"
#include "transport/common/cuda/compare.h"
#include "transport/common/cuda/gather.h"

namespace stand_in {
namespace {

// The device memory that a running kernel sees.
struct Window {
  const Context* context;
  const Block* recent;  // the last block found, which saves most searches

  template <class T>
  T* at(CUdeviceptr address, size_t count = 1) {
    require(address % alignof(T) == 0, CUDA_ERROR_MISALIGNED_ADDRESS, "an access is misaligned");
    if (!recent || !recent->holds(address, count * sizeof(T))) {
      device_bytes(address, count * sizeof(T), context);
      recent = touching(driver.device_memory, address);
    }
    return reinterpret_cast<T*>(recent->bytes.get() + (address - recent->start));
  }
};
Window loads, stores;

template <class Pointer, class T = std::remove_pointer_t<Pointer>>
Pointer checked_cast(CUdeviceptr address) {
  return (std::is_const_v<T> ? loads : stores).template at<T>(address);
}

struct {
  uint32_t x;
} blockIdx, threadIdx;

}  // namespace
}  // namespace stand_in

// A kernel reaches a tensor only by casting an address, so that is where each access is checked.
using stand_in::blockIdx, stand_in::threadIdx;
#define __device__ static inline
#define __global__
#define reinterpret_cast stand_in::checked_cast
#include "transport/common/cuda/compare.cu"
#include "transport/common/cuda/gather.cu"
#undef reinterpret_cast

namespace stand_in {
namespace {

template <class Job>
void run_grid(void (*kernel)(Job), const Job& job, uint32_t blocks, uint32_t threads) {
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) kernel(job);
  }
}

void run_compare(tx::kernel::Comparison job, const Context* context, uint32_t blocks,
                 uint32_t threads) {
  loads = stores = {context};
  run_grid(tx::kernel::tx_compare, job, blocks, threads);
}

void run_gather(tx::kernel::Job job, const Context* context, uint32_t blocks, uint32_t threads) {
  loads = stores = {context};
  require(job.count > 0, CUDA_ERROR_ILLEGAL_ADDRESS, "the job has no piece");
  job.pieces = loads.at<tx::kernel::Piece>(CUdeviceptr(job.pieces), job.count);
  uint32_t axes = 0;
  for (const auto* piece = job.pieces; piece < job.pieces + job.count; ++piece) {
    if (piece->rank) axes = std::max(axes, piece->first_axis + piece->rank);
    require(piece->unit > 0, CUDA_ERROR_LAUNCH_TIMEOUT, "a unit of 0 would never finish");
  }
  std::vector<tx::Axis> host_axes(axes);
  if (axes) std::copy_n(loads.at<tx::Axis>(CUdeviceptr(job.axes), axes), axes, host_axes.begin());
  // An axis may point ahead of the part of its index list that the table has, so its address is
  // translated as an offset from the table.
  const CUdeviceptr table = CUdeviceptr(job.axes);
  for (tx::Axis& axis : host_axes) {
    if (!axis.indices) continue;
    const auto* start = loads.at<int64_t>(table);
    axis.indices = start + int64_t(CUdeviceptr(axis.indices) - table) / 8;
  }
  job.axes = host_axes.data();
  run_grid(tx::kernel::tx_gather, job, blocks, threads);
}

}  // namespace

extern "C" {

CUresult cuModuleLoadData(CUmodule* handle, const void* image) {
  return call([&] {
    const Module module{&current_context(), static_cast<const char*>(image)};
    require(module.ptx.find(".version ") != module.ptx.npos, CUDA_ERROR_INVALID_PTX, "not PTX");
    forbid_during_capture();
    synchronize(current_context());  // as a lazy load may
    *handle = add(driver.modules, module);
  });
}

CUresult cuModuleUnload(CUmodule handle) {
  return call([&] {
    require(find(driver.modules, handle).context == &current_context(), CUDA_ERROR_INVALID_CONTEXT,
            "the module is of another context");
    synchronize(current_context());
    remove(driver.modules, handle);
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule handle, const char* name) {
  return call([&] {
    require(find(driver.modules, handle).has_kernel(name), CUDA_ERROR_NOT_FOUND);
    *function = reinterpret_cast<CUfunction>(handle);
  });
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                        unsigned threads, unsigned block_y, unsigned block_z, unsigned,
                        CUstream handle, void** parameters, void** extra) {
  return call([&] {
    const Context* context = &current_context();
    const auto stream = stream_of(handle);
    const Module& module = find(driver.modules, reinterpret_cast<CUmodule>(function));
    require(module.context == context && stream->context == context, CUDA_ERROR_INVALID_HANDLE,
            "the kernel or the stream is of another context");
    require(blocks > 0 && blocks <= INT32_MAX && threads > 0 && threads <= 1024,
            CUDA_ERROR_INVALID_VALUE, "the grid or the block is empty or too large");
    require(grid_y == 1 && grid_z == 1 && block_y == 1 && block_z == 1 && parameters && !extra,
            CUDA_ERROR_INVALID_VALUE, "the stand-in takes one dimension, and plain parameters");
    auto launch = [&]<class Job>(const char* name,
                                 void (*run)(Job, const Context*, uint32_t, uint32_t)) {
      auto step = [=, job = *static_cast<Job*>(parameters[0])] {
        run(job, context, blocks, threads);
        return true;
      };
      enqueue(stream, {name, step});
    };
    module.has_kernel("tx_compare") ? launch("tx_compare", run_compare)
                                    : launch("tx_gather", run_gather);
  });
}

}  // extern "C"
}  // namespace stand_in
