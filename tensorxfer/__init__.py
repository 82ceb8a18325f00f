"""Move tensors between processes, as they are, by the fastest route there is."""

from typing import TYPE_CHECKING

from tensorxfer._values.codecs.registered import register_type
from tensorxfer._values.pins import pin_state
from tensorxfer._values.selection import at
from tensorxfer._values.shared import empty
from tensorxfer.address import Address, Ticket
from tensorxfer.backends import Backend
from tensorxfer.endpoint import Endpoint
from tensorxfer.errors import (
    BackendUnavailable,
    Cancelled,
    Closed,
    LimitExceeded,
    Mismatch,
    PeerLost,
    TicketExpired,
    TransferError,
    TransferTimeout,
    Unauthorized,
)
from tensorxfer.message import ANY_TAG, Message
from tensorxfer.selection import TensorInfo
from tensorxfer.transfer import Transfer, wait_any

if TYPE_CHECKING:
    from tensorxfer.weights import Publisher, Shard, Subscriber
else:

    def __getattr__(name):
        """Imports weight sync at its first use, so that other programs start sooner."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from tensorxfer import weights

        return globals().setdefault(name, getattr(weights, name))

    def __dir__():
        return sorted({*globals(), *__all__})


__version__ = "0.2.0"

__all__ = [
    "ANY_TAG",
    "Address",
    "Backend",
    "BackendUnavailable",
    "Cancelled",
    "Closed",
    "Endpoint",
    "LimitExceeded",
    "Message",
    "Mismatch",
    "PeerLost",
    "Publisher",
    "Shard",
    "Subscriber",
    "TensorInfo",
    "Ticket",
    "TicketExpired",
    "Transfer",
    "TransferError",
    "TransferTimeout",
    "Unauthorized",
    "at",
    "empty",
    "pin_state",
    "register_type",
    "wait_any",
]
