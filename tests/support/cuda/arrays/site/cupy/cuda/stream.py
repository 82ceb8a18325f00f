import weakref

from tests.support.cuda.arrays import runtime


class Event(runtime.Event):
    done = property(runtime.Event.query)


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.device_id = -1 if null else runtime.get_device()
        self.ptr = 0 if null else runtime.create_stream(self.device_id, non_blocking)
        if not null:
            weakref.finalize(self, runtime.destroy_stream, self.device_id, self.ptr).atexit = False

    def use(self):
        device = runtime.get_device()
        if self.device_id not in (-1, device):
            raise RuntimeError(f"This stream was not created on device {device}")
        runtime.current_streams("cupy")[device] = self
        return self

    def __enter__(self):
        previous = runtime.get_device(), get_current_stream()
        self.use()
        runtime.current_streams("cupy").setdefault("outer", []).append(previous)
        return self

    def __exit__(self, *_):
        streams = runtime.current_streams("cupy")
        device, stream = streams["outer"].pop()
        streams[device] = stream

    def synchronize(self):
        runtime.synchronize(self._device(), self.ptr)

    def record(self):
        return Event(self._device(), self.ptr)

    @property
    def done(self):
        return runtime.is_idle(self._device(), self.ptr)

    def _device(self):
        return self.device_id if self.ptr else runtime.get_device()


Stream.null = Stream(null=True)


def get_current_stream(device_id=-1):
    device = runtime.get_device() if device_id == -1 else device_id
    return runtime.current_streams("cupy").get(device, Stream.null)
