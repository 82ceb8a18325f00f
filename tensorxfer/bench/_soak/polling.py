"""Receives one message as a polling event loop does: it times out or cancels, and retries."""

import asyncio
import contextlib
from collections.abc import Callable
from random import Random
from typing import Any

import tensorxfer as tx

_TIMEOUTS = (0, 1e-5, 1e-4, 1e-3, 1e-2)  # seconds


async def poll(irecv: Callable[[], tx.Transfer], random: Random) -> Any:
    while True:
        attempt = random.choice((_time_out, _time_out, _cancel, _drop))
        with contextlib.suppress(asyncio.TimeoutError, tx.TransferTimeout):
            return await attempt(irecv, random.choice(_TIMEOUTS))


async def _time_out(irecv: Callable[[], tx.Transfer], seconds: float) -> Any:
    return await asyncio.wait_for(irecv(), seconds)


async def _cancel(irecv: Callable[[], tx.Transfer], seconds: float) -> Any:
    """The receive starts early, so its message has often arrived when the task is cancelled."""
    receive = irecv()
    await asyncio.sleep(seconds)
    return await asyncio.wait_for(receive, 0)


async def _drop(irecv: Callable[[], tx.Transfer], seconds: float) -> Any:
    receive = irecv()
    try:
        return receive.wait(0)
    except tx.TransferTimeout:
        await asyncio.sleep(seconds)
        raise
