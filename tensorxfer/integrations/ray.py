"""Registers tensorxfer with Ray Direct Transport, as `tensor_transport="tensorxfer"`."""

from __future__ import annotations

import inspect
import re
from typing import Any

import tensorxfer as tx

__all__ = ["register"]

_OLDEST_RAY = (2, 61)


def register(**options: Any) -> None:
    """Makes "tensorxfer" a tensor transport, here and in the tasks and actors started from here.

    Call it before defining the actors that use it, and as often as you like.

    Args:
        options: For the `Endpoint` that each process opens when it first needs one. `host`
            defaults to $TENSORXFER_HOST, or else the address of the Ray node. Tasks and actors
            inherit the options, and may change theirs by calling this.
    """
    try:
        inspect.signature(tx.Endpoint).bind(**options)
    except TypeError as error:
        raise TypeError(f"register() takes the options of Endpoint, and {error}.") from None
    try:
        import ray
        import torch  # noqa: F401
    except ImportError as error:
        raise tx.BackendUnavailable(
            f'ray: {error}. Install tensorxfer with its "ray" extra.'
        ) from error

    oldest = ".".join(map(str, _OLDEST_RAY))
    if tuple(map(int, re.findall(r"\d+", ray.__version__)[:2])) < _OLDEST_RAY:
        raise tx.BackendUnavailable(
            f"ray: version {ray.__version__} is too old for this transport. "
            f"Upgrade Ray to {oldest} or newer."
        )
    try:
        from tensorxfer.integrations import (
            _ray_settings,
            ray_transport,  # noqa: F401
        )
    except ImportError as error:
        raise tx.BackendUnavailable(
            f"ray: version {ray.__version__} has changed its interface for transports ({error}). "
            f"Upgrade tensorxfer, or install Ray {oldest}."
        ) from error
    _ray_settings.settings.own = _ray_settings.settings.own | options
