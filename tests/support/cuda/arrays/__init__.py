"""Stand-ins for the array libraries, over the stand-in driver.

There is a small CuPy, and a "cuda" device for a CPU build of torch. Both allocate as the real ones
do, so a block that is freed too early is reused at once.
"""

import os
from pathlib import Path

HERE = Path(__file__).parent


def environment():
    """Variables under which any Python process has the driver, CuPy and a torch with GPUs."""
    from tests.support.cuda import build  # imports tensorxfer

    search_path = [str(HERE / "site"), str(build.ROOT), os.environ.get("PYTHONPATH")]
    return build.environment(needs_ucx=False) | {"PYTHONPATH": ":".join(filter(None, search_path))}


def install_torch():
    """Gives this process's torch a "cuda" device. Under `environment()`, importing torch does."""
    import tests.support.cuda.arrays.torch_device  # noqa: F401
