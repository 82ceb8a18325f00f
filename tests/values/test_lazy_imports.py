"""An array library other than NumPy is imported only when a value needs it."""

import subprocess
import sys

import pytest

from tests.support.values import counting, noise


def test_importing_loads_no_array_library_but_numpy():
    check = "import sys, tensorxfer; print({'torch', 'jax', 'tensordict'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "set()\n"


def test_numpy_values_need_no_other_library():
    script = """
import collections, sys, numpy as np, tensorxfer as tx
with tx.Endpoint() as ep:
    ep.send(collections.OrderedDict(a=np.ones(3), b=np.ones(2, ">f4"), c=np.int8(1)), ep.address)
    ep.recv()
print(*sorted({"torch", "jax", "tensordict", "ml_dtypes"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []


@pytest.mark.slow
def test_a_receiver_imports_a_library_when_its_first_array_arrives(spawn):
    a, b = spawn().open(), spawn(fresh=True).open()
    a.run(lambda ep: ep.send([noise("numpy", 3, dtype="bfloat16"), counting(3)], b.address))
    assert b.run(lambda _: "torch" not in sys.modules)
    assert b.run(lambda ep: [str(one.dtype) for one in ep.recv()]) == ["bfloat16", "torch.float32"]
