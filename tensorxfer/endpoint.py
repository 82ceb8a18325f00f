"""`Endpoint`, through which a process sends, receives, publishes and fetches values."""

from __future__ import annotations

import atexit
import contextlib
import functools
import numbers
import operator
import os
import re
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar, cast

from tensorxfer import _core, _routes
from tensorxfer._system import log, settings
from tensorxfer._values import gpu, selection
from tensorxfer.address import Address, Ticket, redact, text_of
from tensorxfer.errors import BackendUnavailable, Closed, LimitExceeded, TransferError
from tensorxfer.message import Message, _Wildcard
from tensorxfer.transfer import Timeout, Transfer, _Receive

_Source = str | Iterable[str] | None
_Tag = int | str | _Wildcard
_Method = TypeVar("_Method")

_MAX_INLINE_BYTES = 2**27
_MAX_PARTITION_SECONDS = 10**6  # the kernel counts milliseconds in an int
# How long an implicit close goes on delivering messages. No caller would see it fail, since the
# endpoint was dropped, was left open at exit, or is closed because of an exception.
_IMPLICIT_CLOSE_SECONDS = 2.0
_STOP_TRANSPORTS_SECONDS = 2.0

_exiting = threading.Event()
_open: dict[_core.Endpoint, log.Log] = {}  # the oldest first


def _native(declaration: _Method) -> _Method:
    """Replaces a method's declaration with the native method of csrc/python/methods.h."""
    return cast("_Method", _core.native_method(declaration))


class Endpoint:
    """Sends and receives values: tensors, or dicts, lists and tuples of tensors and plain leaves.

    Every method is thread-safe. A call's `timeout` is in seconds and covers the whole call. Left
    out, the endpoint's applies, and None waits for ever. A size is a number of bytes, or text such
    as "64k" or "2G".

    Args:
        backend: "auto", a route's name ("shm", "tcp", "ucx", "nixl", an installed backend's or,
            between GPUs, "cuda_ipc" and "nccl"), or names in order of preference. "tcp" uses no
            shared memory. The default is $TENSORXFER_BACKEND, or else "auto".
        host: The address or name to listen on. The default is $TENSORXFER_HOST, or else loopback.
        port: The TCP port to listen on; 0 takes a free one.
        token: Replaces the random secret, so that endpoints that share it can reach each other as
            "host:port". The default is $TENSORXFER_TOKEN.
        timeout: The timeout of calls that give none. It counts from a transfer's last progress.
        inline_bytes: Tensors up to this size are copied into the message itself.
        recv_budget: How many bytes to hold for messages that have not been asked for yet.
        partition_timeout: How long another host may be silent before the peers on it count as lost.
            A process that is only busy or stopped is not lost, since its kernel still answers.
    """

    def __init__(
        self,
        backend: str | Sequence[str] | None = None,
        *,
        host: str | None = None,
        port: int = 0,
        token: str | bytes | None = None,
        timeout: float | None = 60.0,
        inline_bytes: int | str = 2**16,
        recv_budget: int | str = 2**30,
        partition_timeout: float = 30.0,
    ) -> None:
        _core.check_timeout(timeout)
        settings.check()
        _core.set_pool_limit(settings.pool_limit())
        self._preferences = preferences = _routes.requested(_setting(backend, "BACKEND", "auto"))
        for name in preferences.unknown:
            log.warn(f"The backend {name!r} is skipped: there is no such backend.")
        if not preferences.allows_staging:
            _routes.require_gpu_route(preferences.gpu)
        host = _host_in(_setting(host, "HOST", "127.0.0.1"))
        self._core = _core.Endpoint(
            preferences.links(),
            preferences.backend_preferred_to(),
            _routes.profile(preferences),
            host,
            _port(port),
            _secret_of(_setting(token, "TOKEN", None)),
            min(settings.size("inline_bytes", inline_bytes), _MAX_INLINE_BYTES),
            settings.size("recv_budget", recv_budget),
            min(_seconds("partition_timeout", partition_timeout), _MAX_PARTITION_SECONDS),
            timeout,
        )
        self._address, self._timeout = Address(self._core.address()), timeout
        _open[self._core] = events = log.Log(self._core)
        self._on_events = events.on_events
        self._close_quietly = weakref.finalize(self, _close_quietly, self._core)
        self._close_quietly.atexit = False
        try:
            if _exiting.is_set() and threading.current_thread().daemon:
                raise Closed("The interpreter is exiting.")
            self._core.open()
            _warn_if_only_local(host)
            if log.listener() or preferences.may_skip_named():
                self._try_worker()
                events.start_green_writer(functools.partial(_open.__contains__, self._core))
            if preferences.backends() == preferences.names:
                _routes.require_backend(self._core, preferences.names)
        except BaseException:
            self._close_quietly()
            raise

    @property
    def address(self) -> Address:
        """What peers need to reach this endpoint. It holds a secret; share it by any channel."""
        return self._address

    @property
    def timeout(self) -> float | None:
        """The timeout of calls that give none."""
        return self._timeout

    @_native
    def send(
        self,
        value: Any,
        to: str,
        *,
        tag: int | str = 0,
        share: bool = False,
        timeout: Timeout = ...,
    ) -> None:
        """Sends a value, connecting on first use.

        Returns once the caller may change or free the tensors, which may be before they are
        received. With `share`, a receiver on this host gets the same memory for each tensor from
        `empty`, and not a copy. Even a receive with `into` may then see later changes to those.
        """

    @_native
    def recv(
        self,
        source: _Source = None,
        *,
        tag: _Tag = 0,
        into: Any = None,
        device: Any = None,
        timeout: Timeout = ...,
    ) -> Any:
        """Returns the next value with this tag, from `source` or from anyone.

        `source` may be a list of addresses, whose members then take turns. `tag` may be ANY_TAG.

        `into` is a value of the same structure whose tensors are filled in place; the result holds
        them, and the message's plain leaves. `device` is where new tensors go, such as "cpu" or
        "cuda:1". Left out, host tensors stay on the host, and GPU tensors go to the current device.
        """

    @_native
    def recv_from(  # type: ignore[empty-body]
        self,
        source: _Source = None,
        *,
        tag: _Tag = 0,
        into: Any = None,
        device: Any = None,
        timeout: Timeout = ...,
    ) -> Message:
        """As `recv`, but returns the value with its sender's address and its tag."""

    def connect(self, peer: str | Ticket, *, timeout: Timeout = ...) -> None:
        """Connects to a peer, and waits until something listens at a "host:port".

        Other calls connect by themselves, but try only once. A whole address or a ticket comes from
        an endpoint that was listening, so it raises PeerLost at once if that one has ended.
        """
        self._core.connect(str(peer) if isinstance(peer, Ticket) else peer, timeout)

    def publish(self, value: Any, *, copy: bool = False, writable: bool = False) -> Ticket:
        """Lets any holder of the ticket fetch the value, any number of times, until `release`.

        Each fetch reads the tensors as they are then, with no call on this side. `copy=True`
        publishes a snapshot instead. With `writable=True` the ticket also allows `write`.
        """
        return Ticket(self._core.publish(value, bool(copy), bool(writable)))

    def fetch(
        self,
        ticket: Ticket | str,
        *,
        select: Any = None,
        into: Any = None,
        device: Any = None,
        timeout: Timeout = ...,
    ) -> Any:
        """Returns a published value. `into` and `device` are as for `recv`.

        `select` takes only a part: `{"wte": np.s_[:1000], "blocks": {3: ...}}`. `into` then has the
        structure of that part.
        """
        try:
            return self._core.fetch(*_fetch_arguments(ticket, select, into, device), timeout)
        except BaseException as error:
            self._wrap_transfer(error)
            raise

    def write(
        self, ticket: Ticket | str, value: Any, *, select: Any = None, timeout: Timeout = ...
    ) -> None:
        """Puts the value's tensors where a `fetch` with this `select` would read, and returns once
        they are there. The owner makes no call, but must have published with `writable=True`."""
        try:
            self._core.write(text_of(ticket), value, selection.encode(select), timeout)
        except BaseException as error:
            self._wrap_transfer(error)
            raise

    def describe(self, ticket: Ticket | str, *, timeout: Timeout = ...) -> Any:
        """A published value, with a `TensorInfo` in place of each tensor. No tensor's bytes move.

        Containers other than lists and tuples come as dicts or lists.
        """
        try:
            return self._core.describe(text_of(ticket), timeout)
        except BaseException as error:
            self._wrap_transfer(error)
            raise

    def release(self, ticket: Ticket | str, *, timeout: Timeout = ...) -> None:
        """Withdraws one of this endpoint's publications, if it has not been already.

        Afterwards the tensors may change: a fetch that had not read them all raises TicketExpired,
        and may leave its `into` partly written. No byte of a write lands once this has returned. If
        a write cannot be stopped in time, it raises TransferTimeout, and has to be called again.
        """
        self._core.release(text_of(ticket), timeout)

    def isend(self, value: Any, to: str, *, tag: int | str = 0, share: bool = False) -> Transfer:
        """Starts a `send`, and returns at once."""
        return Transfer(self, self._core.isend(value, to, tag, bool(share)))

    def irecv(
        self, source: _Source = None, *, tag: _Tag = 0, into: Any = None, device: Any = None
    ) -> Transfer:
        """Starts a `recv`, and returns at once."""
        return _Receive(self, self._core.irecv(source, tag, into, gpu.output_device(device)))

    def ifetch(
        self, ticket: Ticket | str, *, select: Any = None, into: Any = None, device: Any = None
    ) -> Transfer:
        """Starts a `fetch`, and returns at once."""
        return Transfer(self, self._core.ifetch(*_fetch_arguments(ticket, select, into, device)))

    def iwrite(self, ticket: Ticket | str, value: Any, *, select: Any = None) -> Transfer:
        """Starts a `write`, and returns at once."""
        return Transfer(self, self._core.iwrite(text_of(ticket), value, selection.encode(select)))

    def stats(self) -> dict[str, Any]:
        """The endpoint's counters, as plain JSON values."""
        return self._core.stats()

    def pending(self) -> list[dict[str, Any]]:
        """A dict of plain values for each unfinished transfer, oldest first. Its `waiting_for` says
        in words why the transfer has not ended."""
        return self._core.pending()

    def explain(self, peer: str | Ticket) -> str:
        """Connects to a peer or a ticket's owner, and returns readable text that says which route
        is used for it, and why no better route is."""
        peer = str(peer) if isinstance(peer, Ticket) else peer
        try:
            explanation = _routes.explain(self._preferences, *self._core.probe(peer, ...))
        except BackendUnavailable as error:
            explanation = f"host memory: no route\n  {error}"
        return f"{redact(str(peer).strip())}\n{explanation}"

    def close(self, timeout: Timeout = ...) -> None:
        """Delivers the sends and writes that have started, or raises: TransferTimeout at the
        deadline, or PeerLost if a peer dies meanwhile without its message.

        Either way the endpoint is closed: pending receives raise Closed, and its tickets stop
        working. The messages of a `Publisher` or a `Subscriber` are not waited for.
        """
        if timeout is not ...:
            _core.check_timeout(timeout)
        _close(self._core, timeout)

    def __enter__(self) -> Endpoint:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self.close()
        else:
            self._close_quietly()

    def __repr__(self) -> str:
        return f"<Endpoint {redact(str(self._address))}>"

    def __reduce__(self) -> Any:
        raise TypeError("An Endpoint stays in its process. Pass its .address, or open a new one.")

    def _ifetch_after(self, ticket: str, watermark: int, select: Any, into: Any = None) -> Transfer:
        """As `ifetch`, but the owner holds the fetch until it has raised the publication's
        watermark this far. It sends the bytes of such fetches oldest first. Relays use this."""
        arguments = _fetch_arguments(ticket, select, into, None)
        return Transfer(self, self._core.ifetch(*arguments, watermark))

    def _raise_watermark(self, ticket: str, watermark: int) -> None:
        self._core.raise_watermark(ticket, watermark)

    def _require_worker(self) -> None:
        self._core.start_worker(self._on_events)

    def _try_worker(self) -> None:
        """Without the worker thread, a dropped transfer keeps its tensors until `close`."""
        try:  # noqa: SIM105 (contextlib.suppress would slow every isend)
            self._require_worker()
        except LimitExceeded:
            pass

    def _wrap_transfer(self, error: Any) -> None:
        operation = getattr(error, "transfer", None)
        if isinstance(operation, _core.Operation):
            error.transfer = Transfer(self, operation)


def _fetch_arguments(
    ticket: Ticket | str, select: Any, into: Any, device: Any
) -> tuple[str, object, object, object]:
    return text_of(ticket), selection.encode(select), into, gpu.output_device(device)


def _close(core: _core.Endpoint, timeout: Timeout) -> None:
    try:
        core.close(timeout)
    finally:
        if events := _open.pop(core, None):
            events.write()


def _close_quietly(core: _core.Endpoint) -> None:
    with contextlib.suppress(TransferError):
        _close(core, _IMPLICIT_CLOSE_SECONDS)


@atexit.register
def _close_all() -> None:
    """Sets `_exiting` first, so that a daemon thread cannot reopen its endpoint after Closed."""
    _exiting.set()
    for core in reversed(_open.copy()):
        _close_quietly(core)


def _stop_transports_before_fork() -> None:
    """A child cannot use UCX if it ran during the fork, and programs often fork before any peer
    has connected."""
    for core in _open.copy():
        core.stop_unused_transports(_STOP_TRANSPORTS_SECONDS)


os.register_at_fork(before=_stop_transports_before_fork, after_in_child=_open.clear)


def _setting(given: Any, name: str, default: str | None) -> Any:
    return given if given is not None else settings.variable(name) or default


def _host_in(host: object) -> str:
    if not isinstance(host, str):
        raise TypeError(f"host is an address or a name, not a {type(host).__name__}.")
    return host.strip().removeprefix("[").removesuffix("]")


def _warn_if_only_local(host: str) -> None:
    """Debian maps a machine's own name to 127.0.1.1."""
    if re.search(r"^[\d.]*$|:|localhost|loopback", host, re.IGNORECASE):
        return
    import socket

    bound = str(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][4][0])
    if bound == "::1" or bound.startswith("127."):
        log.warn(
            f"host={host!r} resolves to the loopback address {bound}, so other hosts cannot reach "
            'this endpoint. Pass the address of a network interface, or "0.0.0.0" for all of them.'
        )


def _port(port: int) -> int:
    try:
        port = operator.index(port)
    except TypeError:
        raise TypeError(f"port is an int, not a {type(port).__name__}.") from None
    if not 0 <= port <= 65535:
        raise ValueError(f"port is {port}; it must be from 0 to 65535.")
    return port


def _seconds(name: str, value: object) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is a number of seconds, not a {type(value).__name__}.")
    if not float(value) >= 1:
        raise ValueError(f"{name} is {value}; it must be 1 or more.")
    return float(value)


def _secret_of(token: str | bytes | None) -> bytes | None:
    if token is None:
        return None
    if not isinstance(token, str | bytes):
        raise TypeError(f"token is a str or bytes, not a {type(token).__name__}.")
    # A token read from a file ends in a newline on one side, and perhaps not on the other.
    key = (os.fsencode(token) if isinstance(token, str) else token).strip()
    if not key:
        raise ValueError("token is empty. Leave it out to get a random secret.")
    import hashlib  # loads OpenSSL, which most endpoints never need

    return hashlib.blake2b(key, digest_size=16, person=b"tensorxfer").digest()
