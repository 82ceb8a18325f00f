"""Move tensors between processes, as they are, by the fastest route there is."""

from tensorxfer._values.containers import register_type
from tensorxfer._values.pins import pin_state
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
from tensorxfer.selection import TensorInfo
from tensorxfer.transfer import Transfer

__version__ = "0.1.0"

__all__ = [
    "Address",
    "Backend",
    "BackendUnavailable",
    "Cancelled",
    "Closed",
    "Endpoint",
    "LimitExceeded",
    "Mismatch",
    "PeerLost",
    "TensorInfo",
    "Ticket",
    "TicketExpired",
    "Transfer",
    "TransferError",
    "TransferTimeout",
    "Unauthorized",
    "pin_state",
    "register_type",
]
