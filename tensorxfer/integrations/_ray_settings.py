"""Holds a Ray process's options and endpoint. Every worker imports this, so it avoids torch."""

from __future__ import annotations

import os
import threading
from typing import Any

import ray

import tensorxfer as tx

Options = dict[str, Any]


class Settings:
    """This process's options, and the endpoint that it opens with them."""

    def __init__(self) -> None:
        self.own: Options = {}
        self.inherited: Options | None = None
        self._opening = threading.Lock()
        self._opened: tuple[object, tx.Endpoint] | None = None

    @property
    def options(self) -> Options:
        return (self.inherited or {}) | self.own

    def endpoint(self) -> tx.Endpoint:
        """Returns the process's endpoint, which is opened on first use.

        A fork, a change of options, or a `ray.init` on another address replaces the endpoint. The
        old one closes once no publication or fetch refers to it.
        """
        # Ray has a deadline of its own, at which it aborts.
        options = with_node_host({"timeout": None} | self.options)
        wanted = os.getpid(), options
        with self._opening:
            if self._opened is None or self._opened[0] != wanted:
                self._opened = wanted, tx.Endpoint(**options)
            return self._opened[1]

    def __reduce__(self) -> tuple[Any, ...]:
        return inherit_if_first, (self.options,)


settings = Settings()


def inherit_if_first(options: Options) -> Settings:
    """For a process whose creator gave it no options, such as an actor of another job."""
    if settings.inherited is None:
        settings.inherited = options
    return settings


def with_node_host(options: Options) -> Options:
    """Makes an endpoint listen on the Ray node's address, unless the user has chosen a host."""
    has_host = options.get("host") is not None or os.environ.get("TENSORXFER_HOST", "").strip()
    # Before `ray.init`, Ray would find the address by opening a socket to a public one.
    if has_host or not ray.is_initialized():
        return options
    return options | {"host": ray.util.get_node_ip_address()}  # type: ignore[no-untyped-call]
