"""Registering the Ray transport with a wrong option, or with a Ray that does not fit.

These tests need no cluster.
"""

import os
import re
import subprocess
import sys

import pytest

import tensorxfer as tx
from tensorxfer.integrations import ray as tx_ray
from tests.support.remote import ROOT

try:
    import ray
    import torch  # noqa: F401 (the transport needs it)
except ImportError:
    if os.environ.get("CI"):
        raise
    pytest.skip("Ray and torch are not both installed", allow_module_level=True)


def test_each_missing_hook_of_rays_gets_a_warning():
    script = """if True:
        import sys
        import ray
        from ray.experimental.rdt import rdt_manager, util

        del ray.remote_function.RemoteFunction._remote, ray.actor.ActorClass._remote
        del ray._private.function_manager.FunctionActorManager.get_execution_info
        del util._ensure_default_transports_registered
        del rdt_manager.RDTManager.wait_until_custom_transports_registered
        import tensorxfer.integrations._ray_hooks
        assert "torch" not in sys.modules, "every worker would import torch"
    """
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    warned = re.findall(r"RuntimeWarning: Ray .*, so (.*)\. Upgrade tensorxfer", done.stderr)
    expected = ["tasks cannot send", "restarted", "reused worker", "plain actors", "blocks until"]
    for consequence, words in zip(warned, expected, strict=True):
        assert words in consequence


def test_an_unknown_option_is_named():
    with pytest.raises(TypeError, match="bakend"):
        tx_ray.register(bakend="tcp")


def test_a_ray_that_is_old_or_missing_gets_a_remedy(monkeypatch):
    monkeypatch.setattr(ray, "__version__", "2.9.3")
    with pytest.raises(tx.BackendUnavailable, match=r"2\.9\.3 is too old.*Upgrade Ray"):
        tx_ray.register()
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(tx.BackendUnavailable, match='"ray" extra'):
        tx_ray.register()


def test_a_ray_whose_interface_has_changed_gets_a_remedy(monkeypatch):
    # An error that has come from the driver may have imported it.
    monkeypatch.delitem(sys.modules, "tensorxfer.integrations.ray_transport", raising=False)
    monkeypatch.delattr(tx.integrations, "ray_transport", raising=False)
    monkeypatch.delattr(ray.experimental, "TensorTransportManager")
    with pytest.raises(tx.BackendUnavailable, match=r"has changed.*Upgrade tensorxfer"):
        tx_ray.register()
