"""Prints the named kernel's source, such as gather.cu, as PTX in a C++ string literal.

It takes the oldest NVRTC that we support, since a driver refuses PTX that is newer than itself.
"""

import ctypes
import importlib.metadata
import sys
from pathlib import Path

HERE = Path(__file__).parent
PTX_TARGET = "compute_50"  # drivers compile it for any later GPU
CHECKED_TARGET = "sm_90"


def load_nvrtc():
    folder = importlib.metadata.distribution("nvidia-cuda-nvrtc-cu12").locate_file(
        "nvidia/cuda_nvrtc/lib"
    )
    ctypes.CDLL(str(folder / "libnvrtc-builtins.so.12.0"))
    return ctypes.CDLL(str(folder / "libnvrtc.so.12"))


def compile_for(nvrtc, name, target):
    def text_of(kind):
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{kind}")(program, text)
        return text.value.decode()

    program = ctypes.c_void_p()
    source = (HERE / name).read_bytes()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, name.encode(), 0, None, None)
    options = [f"-arch={target}".encode(), b"-std=c++17", f"-I{HERE.parents[2]}".encode()]
    if nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options)):
        sys.exit(text_of("ProgramLog"))
    return text_of("PTX")


if __name__ == "__main__":
    nvrtc, name = load_nvrtc(), sys.argv[1]
    compile_for(nvrtc, name, CHECKED_TARGET)  # as far as machine code
    lines = compile_for(nvrtc, name, PTX_TARGET).splitlines()
    print(f"// Generated from {name} by `make ptx`.")
    print('R"ptx(', *(line for line in lines if line and line[:2] != "//"), ')ptx"', sep="\n")
