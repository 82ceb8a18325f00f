"""A pickle names its class by module, so these classes must stay where they have always been."""

import pickle

import pytest

import tensorxfer as tx
from tensorxfer.backends import Read

MODULES = {
    tx.Address: "address",
    tx.Ticket: "address",
    tx.TensorInfo: "selection",
    Read: "backends.interface",
    tx.TransferError: "errors",
    **dict.fromkeys(tx.TransferError.__subclasses__(), "errors"),
}


@pytest.mark.parametrize("cls", MODULES, ids=lambda cls: cls.__name__)
def test_a_pickle_of_version_0_1_finds_its_class(cls):
    reference = f"ctensorxfer.{MODULES[cls]}\n{cls.__name__}\n.".encode()
    assert pickle.loads(reference) is cls
