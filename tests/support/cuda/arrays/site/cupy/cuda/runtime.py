from tests.support.cuda.arrays import runtime

CUDARuntimeError = runtime.CudaError
getDevice = runtime.get_device
setDevice = runtime.set_device


def getDeviceCount():
    """Raises if there is no device."""
    return runtime.ask("cuDeviceGetCount")
