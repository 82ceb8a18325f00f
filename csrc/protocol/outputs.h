// A receive's new GPU tensors. They come from their library's allocator, which takes Python.
#pragma once

#include "memory/gpus.h"
#include "protocol/manifest.h"

namespace tx {

struct OutputSpec {
  Library library;
  std::string dtype;
  std::vector<int64_t> shape;
  uint64_t size;
};

// Whoever makes them fills in the results, and then finishes it.
struct Outputs final : Request {
  Outputs(std::vector<OutputSpec> specs, std::shared_ptr<void> output_device)
      : specs(std::move(specs)), output_device(std::move(output_device)) {}

  // Nothing has been written, so there is nothing to wait for.
  void cancel() override { finish(Error(ErrorCode::kCancelled, "The receive was cancelled.")); }

  const std::vector<OutputSpec> specs;
  const std::shared_ptr<void> output_device;  // as in Transfer

  bool postponed = false;  // their stream is capturing a graph, so ask again later
  std::vector<Region> regions;
  std::shared_ptr<void> tensors;  // the binding's list of them
  FencePtr fence;  // their memory may have just been freed, with work on it still queued
};

}  // namespace tx
