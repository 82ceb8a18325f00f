// A request to allocate a receive's new GPU tensors.
//
// The tensors come from their library's allocator, so a thread that can run Python has to make
// them. That thread fills in the results and then calls finish(). Other threads read the results
// only once done() is true.
#pragma once

#include "memory/gpus.h"
#include "protocol/manifest.h"

namespace tx {

// One tensor to allocate.
struct OutputSpec {
  Library library;
  std::string dtype;
  std::vector<int64_t> shape;
  uint64_t size;
};

struct Outputs final : Request {
  Outputs(std::vector<OutputSpec> specs, std::shared_ptr<void> output_device)
      : specs(std::move(specs)), output_device(std::move(output_device)) {}

  // Nothing has been written, so there is nothing to wait for.
  void cancel() override { finish(Error(ErrorCode::kCancelled, "The receive was cancelled.")); }

  const std::vector<OutputSpec> specs;
  const std::shared_ptr<void> output_device;  // as in Transfer

  bool postponed = false;  // the stream is capturing a CUDA graph, so ask again later
  std::vector<Region> regions;
  std::shared_ptr<void> tensors;  // the Python list of the new tensors
  // Must pass before the tensors are written. Their memory may have just been freed, with work on
  // it still queued on the stream.
  FencePtr fence;
};

}  // namespace tx
