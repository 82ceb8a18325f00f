"""Streams named tensors from one process along a chain of others, in bounded memory.

The first process packs the tensors into buckets. It sends each bucket's layout and then its bytes,
in chunks, with the bucket's number as their tag. An empty layout ends the stream. The others relay
each chunk as soon as they have it, while their consumer is still reading the previous bucket.

A process that fails closes its endpoint, so those after it raise too. Those before it finish, which
makes the first error along the chain the one that names the cause.
"""

from __future__ import annotations

import asyncio
import collections
import contextlib
import itertools
import math
from collections.abc import AsyncIterator, Iterator
from typing import Any

import torch

import tensorxfer as tx

Weight = tuple[str, torch.Tensor]
_Slot = tuple[torch.dtype, torch.Size, int]  # the last is the offset in the bucket
_Layout = list[tuple[str, _Slot]]

_ALIGNMENT = 256  # as CUDA aligns an allocation
_CHUNK_BYTES = 4 * 2**20  # each process delays the next by one chunk
# The network is idle while the first bucket is packed, and while the last one is consumed.
_MAX_BUCKET_BYTES = 256 * 2**20


class Chain:
    """One process's place in the chain, between the endpoints at two addresses.

    The endpoint needs `recv_budget=0`, so that no bucket arrives before there is memory for it.
    """

    def __init__(
        self,
        endpoint: tx.Endpoint,
        predecessor: str | None,
        successor: str | None,
        bucket_size: int,
        device: torch.device,
    ) -> None:
        self._endpoint, self._predecessor, self._successor = endpoint, predecessor, successor
        self._bucket_size = _aligned(min(bucket_size, _MAX_BUCKET_BYTES))
        self._device = device
        self._has_lost_successor = False
        self.is_clean = False
        """Whether a stream has ended with the endpoint open, and no message left in it."""

    async def send(self, weights: AsyncIterator[Weight]) -> None:
        """Takes all the tensors, even after an error, since other ranks may be gathering them.

        A tensor may change as soon as the next one has been asked for.
        """
        try:
            with self._stream():
                if self._successor:
                    await self._send_buckets(weights)
        finally:
            async for _ in weights:
                pass

    async def receive(self) -> AsyncIterator[Weight]:
        """Each tensor stays unchanged until the next one is asked for.

        The successor has a tensor before it is yielded, so the consumer may change it.
        """
        with self._stream():
            memory = self._allocate(2 * self._bucket_size)
            unread: collections.deque[Weight] = collections.deque()
            size = 0
            for tag in itertools.count():
                layout = await asyncio.to_thread(self._endpoint.recv, self._predecessor, tag=tag)
                sends = self._pass_on(layout, tag)
                unread_size, size = size, _aligned(_size_of(layout))
                if unread_size + size > len(memory):
                    while unread:
                        yield unread.popleft()
                if size > len(memory):
                    del memory  # frees it first, unless the consumer still has a tensor
                    memory = torch.empty(size, dtype=torch.uint8, device=self._device)
                start = len(memory) - size if tag % 2 else 0  # the unread bucket has the other end
                relayed = self._start_relaying(_chunks(memory[start:], layout), tag, sends)
                try:
                    while unread:
                        yield unread.popleft()
                    await relayed
                finally:
                    relayed.cancel()
                if not layout:
                    return
                unread.extend((name, _view(memory[start:], slot)) for name, slot in layout)

    async def _send_buckets(self, weights: AsyncIterator[Weight]) -> None:
        tags = itertools.count()
        in_flight: list[tx.Transfer] = []

        async def send(layout: _Layout, data: torch.Tensor) -> None:
            """Returns once the previous bucket has been received."""
            nonlocal in_flight
            tag, parts = next(tags), (layout, *_chunks(data, layout))
            previous, in_flight = in_flight, [s for one in parts for s in self._pass_on(one, tag)]
            await asyncio.to_thread(self._finish, previous)

        bucket, spare = self._allocate(2 * self._bucket_size).chunk(2)
        layout: _Layout = []
        async for name, tensor in weights:
            offset = _aligned(_size_of(layout))
            if layout and offset + tensor.nbytes > self._bucket_size:
                await send(layout, bucket)
                bucket, spare, layout, offset = spare, bucket, [], 0
            slot = tensor.dtype, tensor.shape, offset
            if tensor.nbytes <= self._bucket_size:
                _view(bucket, slot).copy_(tensor.detach())
                layout.append((name, slot))
            else:
                await send([(name, slot)], tensor.detach().contiguous().view(-1).view(torch.uint8))
                await asyncio.to_thread(self._finish, in_flight)
                in_flight = []
        if layout:
            await send(layout, bucket)
        await send([], bucket)
        await asyncio.to_thread(self._finish, in_flight)

    def _start_relaying(
        self, chunks: list[torch.Tensor], tag: int, sends: list[tx.Transfer]
    ) -> asyncio.Future[None]:
        """Relays on a thread, since a consumer may block the event loop. The receives are posted
        here, so that they wait for what the consumer has queued on its CUDA stream."""
        receives = [self._endpoint.irecv(self._predecessor, tag=tag, into=one) for one in chunks]

        def relay() -> None:
            for receive in receives:
                sends.extend(self._pass_on(receive.wait(), tag))
            self._finish(sends)

        return asyncio.get_running_loop().run_in_executor(None, relay)

    def _pass_on(self, value: Any, tag: int) -> list[tx.Transfer]:
        if self._successor is None or self._has_lost_successor:
            return []
        return [self._endpoint.isend(value, self._successor, tag=tag)]

    def _finish(self, sends: list[tx.Transfer]) -> None:
        """Afterwards their memory may be reused."""
        for send in sends:
            if self._has_lost_successor:
                send.cancel()
            try:
                send.wait()
            except (tx.PeerLost, tx.Cancelled):
                self._has_lost_successor = True

    def _allocate(self, size: int) -> Any:
        if self._device.type == "cpu":
            return tx.empty(size, torch.uint8)  # a successor on this host maps it
        return torch.empty(size, dtype=torch.uint8, device=self._device)

    @contextlib.contextmanager
    def _stream(self) -> Iterator[None]:
        self.is_clean = False
        try:
            yield
            self.is_clean = not self._has_lost_successor
        finally:
            if not self.is_clean:
                close_now(self._endpoint)


def close_now(endpoint: tx.Endpoint) -> None:
    with contextlib.suppress(tx.TransferError):
        endpoint.close(timeout=0)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _end_of(slot: _Slot) -> int:
    dtype, shape, offset = slot
    return offset + math.prod(shape) * dtype.itemsize


def _size_of(layout: _Layout) -> int:
    return _end_of(layout[-1][1]) if layout else 0


def _view(bucket: torch.Tensor, slot: _Slot) -> torch.Tensor:
    dtype, shape, offset = slot
    return bucket[offset : _end_of(slot)].view(dtype).view(shape)


def _chunks(bucket: torch.Tensor, layout: _Layout) -> list[torch.Tensor]:
    size = _size_of(layout)
    return [
        bucket[start : min(start + _CHUNK_BYTES, size)] for start in range(0, size, _CHUNK_BYTES)
    ]
