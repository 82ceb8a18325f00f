// Events. Each holds a position in a stream.
#include "streams.h"

namespace stand_in {
extern "C" {

CUresult cuEventCreate(CUevent* handle, unsigned flags) {
  return call([&] {
    const unsigned known = CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING;
    require(!(flags & ~known), CUDA_ERROR_INVALID_VALUE, "the stand-in has no such flags");
    *handle = add(driver.events, Event{&current_context()});
  });
}

CUresult cuEventDestroy(CUevent handle) {
  return call([&] { remove(driver.events, handle); });
}

CUresult cuEventRecord(CUevent handle, CUstream stream_handle) {
  return call([&] {
    Event& event = find(driver.events, handle);
    const auto stream = stream_of(stream_handle);
    require(event.context == stream->context, CUDA_ERROR_INVALID_HANDLE,
            "the event and the stream are of different contexts");
    forbid_capture(*stream);  // CUDA allows this, but a later query of the event fails
    event.position = enqueue(stream, {});
  });
}

CUresult cuEventQuery(CUevent handle) {
  return call([&] {
    forbid_during_capture();
    require(reached(find(driver.events, handle).position), CUDA_ERROR_NOT_READY);
  });
}

CUresult cuEventSynchronize(CUevent handle) {
  return call([&] {
    forbid_during_capture();
    wait_for(find(driver.events, handle).position);
  });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  return call([&] {
    require(flags == 0, CUDA_ERROR_INVALID_VALUE, "the flags are not 0");
    enqueue(stream_of(stream), {.after = {find(driver.events, event).position}});
  });
}

}  // extern "C"
}  // namespace stand_in
