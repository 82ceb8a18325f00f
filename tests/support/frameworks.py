"""The environments of the RL frameworks, which `make frameworks` sets up."""

from tests.conftest import unavailable
from tests.support.remote import ROOT


def python_with(framework):
    """The interpreter that can import "verl" or "torchrl"."""
    environment = ROOT / ".venv" / framework
    if not (environment / "ready").exists():
        unavailable(f"{framework} is not installed; run `make frameworks`")
    return str(environment / "bin/python")
