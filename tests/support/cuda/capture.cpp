// Stream capture. The graph is only a count of the work that was captured, and cannot be launched.
#include "streams.h"

namespace stand_in {
namespace {

thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

}  // namespace

void forbid_capture(Stream& stream) {
  if (!stream.capture) return;
  stream.capture->invalidated = true;
  throw Error{CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the stream is capturing"};
}

void forbid_during_capture() {
  if (capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return;
  for (const auto& [_, stream] : driver.streams) {
    auto& capture = stream->capture;
    if (!capture) continue;
    if (capture_mode != CU_STREAM_CAPTURE_MODE_GLOBAL && capture->thread != pthread_self())
      continue;
    capture->invalidated = true;
    throw Error{CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the call is unsafe during a capture"};
  }
}

extern "C" {

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return call([&] {
    require(*mode <= CU_STREAM_CAPTURE_MODE_RELAXED, CUDA_ERROR_INVALID_VALUE, "no such mode");
    std::swap(*mode, capture_mode);
  });
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
  return call([&] {
    Stream& stream = *find(driver.streams, handle);
    require(mode == CU_STREAM_CAPTURE_MODE_GLOBAL && !stream.blocking, CUDA_ERROR_INVALID_VALUE,
            "the stand-in captures only a non-blocking stream, in the global mode");
    require(!stream.capture, CUDA_ERROR_ILLEGAL_STATE, "the stream is capturing already");
    stream.capture = Capture{pthread_self()};
  });
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  return call([&] {
    const auto stream = stream_of(handle);
    *status = !stream->capture               ? CU_STREAM_CAPTURE_STATUS_NONE
              : stream->capture->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                             : CU_STREAM_CAPTURE_STATUS_ACTIVE;
  });
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph* graph) {
  return call([&] {
    const auto capture = std::exchange(find(driver.streams, handle)->capture, std::nullopt);
    require(capture.has_value(), CUDA_ERROR_ILLEGAL_STATE, "the stream is not capturing");
    require(!capture->invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    *graph = reinterpret_cast<CUgraph>(capture->nodes + 1);
  });
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode*, size_t* count) {
  return call([&] { *count = reinterpret_cast<size_t>(graph) - 1; });
}

CUresult cuGraphDestroy(CUgraph) {
  return call([] {});
}

}  // extern "C"
}  // namespace stand_in
