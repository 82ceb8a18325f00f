from cupy.cuda import runtime


class Device:
    def __init__(self, device=None):
        self.id = runtime.getDevice() if device is None else int(device)
        self._previous = []

    def use(self):
        runtime.setDevice(self.id)
        return self

    def __enter__(self):
        self._previous.append(runtime.getDevice())
        return self if self._previous[-1] == self.id else self.use()

    def __exit__(self, *_):
        runtime.setDevice(self._previous.pop())  # which gives that device a context, as in CuPy

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id

    def __repr__(self):
        return f"<CUDA Device {self.id}>"
