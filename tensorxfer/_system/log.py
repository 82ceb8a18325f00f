"""Passes events on to the `tensorxfer` logger, if the application has set logging up.

Events that show a mistake in the program's settings are also Python warnings.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from tensorxfer import _core

if TYPE_CHECKING:
    from logging import Logger

_WARNING = 30  # logging's level
_MAX_EVENTS = 2048
_GREEN_INTERVAL = 0.1  # seconds


def listener() -> Logger | None:
    """The logger, if it has a handler. Without one, logging would print warnings to stderr."""
    if "logging" not in sys.modules:
        return None
    import logging

    logger = logging.getLogger("tensorxfer")
    return logger if logger.hasHandlers() else None


def warn(text: str) -> None:
    if logger := listener():
        logger.warning("%s", text)
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__package__") in ("tensorxfer", __package__):
        frame, level = frame.f_back, level + 1
    warnings.warn(text, RuntimeWarning, stacklevel=level)


class Log:
    """Writes an endpoint's events to the logger.

    Where gevent or eventlet has replaced `threading`, logging's locks do not work between real
    threads. The worker thread then only gathers the events, and a green thread writes them.
    """

    def __init__(self, core: _core.Endpoint) -> None:
        self._core = core
        self._events: deque[tuple[int, str]] = deque(maxlen=_MAX_EVENTS)

    def on_events(self) -> None:
        """The worker thread calls this when there are new events."""
        self._events.extend(self._core.take_new_events())
        if self._events and not _threads_are_green():
            self.write()

    def write(self) -> None:
        self._events.extend(self._core.take_new_events())
        with contextlib.suppress(IndexError):  # another thread may be writing too
            while True:
                level, text = self._events.popleft()
                if level > _WARNING:
                    warn(text)
                elif logger := listener():
                    logger.log(level, "%s", text)

    def start_green_writer(self, is_open: Callable[[], bool]) -> None:
        def run() -> None:
            while is_open():
                self.write()
                threading.Event().wait(_GREEN_INTERVAL)

        if _threads_are_green():
            threading.Thread(target=run, daemon=True).start()


def _threads_are_green() -> bool:
    return type(threading.Lock()).__module__ != "_thread"
