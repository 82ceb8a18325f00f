"""Real kernel restrictions for the calling process, shared by the tests and the benchmarks.

Children inherit them, and none can be undone.
"""

import ctypes
import errno
import fcntl
import os
import platform
import resource
import socket
import struct
from pathlib import Path

_libc = ctypes.CDLL(None, use_errno=True)

# The audit architecture, and the numbers of system calls.
_ABIS = {
    "x86_64": (
        0xC000003E,
        {"seccomp": 317, "readv": 310, "writev": 311, "vmsplice": 278, "sendmsg": 46},
    ),
    "aarch64": (
        0xC00000B7,
        {"seccomp": 277, "readv": 270, "writev": 271, "vmsplice": 75, "sendmsg": 211},
    ),
}
_BPF_LOAD, _BPF_JUMP_IF_EQUAL, _BPF_RETURN = 0x20, 0x15, 0x06
_SECCOMP_DATA_NR, _SECCOMP_DATA_ARCH = 0, 4
_SECCOMP_RET_ALLOW, _SECCOMP_RET_ERRNO = 0x7FFF0000, 0x00050000
_SECCOMP_SET_MODE_FILTER = 1
_SECCOMP_FILTER_FLAG_TSYNC, _SECCOMP_FILTER_FLAG_SPEC_ALLOW = 1, 4
_PR_SET_NO_NEW_PRIVS = 38
_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_CAPABILITY_VERSION, _CAP_IPC_LOCK, _CAP_SYS_ADMIN, _CAP_SYS_RESOURCE = 0x20080522, 14, 21, 24


class SandboxUnavailable(OSError):
    """This machine does not let the process restrict itself in that way."""


def forbid_direct_copy() -> None:
    """Make `process_vm_readv` and `process_vm_writev` fail with EPERM, in every thread.

    This is what a process meets under Yama and in many containers.
    """
    _forbid("readv", "writev")


def forbid_splicing() -> None:
    """Make `vmsplice` fail with EPERM, as some container runtimes do."""
    _forbid("vmsplice")


def forbid_sending() -> None:
    """Make `sendmsg` fail with EPERM, as a firewall's rule can."""
    _forbid("sendmsg")


def _forbid(*calls: str) -> None:
    if platform.machine() not in _ABIS:
        raise SandboxUnavailable(f"no seccomp filter is written for {platform.machine()}")
    arch, numbers = _ABIS[platform.machine()]
    program = [  # opcode, instructions to skip if true, and if false, operand
        (_BPF_LOAD, 0, 0, _SECCOMP_DATA_ARCH),
        (_BPF_JUMP_IF_EQUAL, 0, 1 + len(calls), arch),
        (_BPF_LOAD, 0, 0, _SECCOMP_DATA_NR),
        *((_BPF_JUMP_IF_EQUAL, len(calls) - i, 0, numbers[call]) for i, call in enumerate(calls)),
        (_BPF_RETURN, 0, 0, _SECCOMP_RET_ALLOW),
        (_BPF_RETURN, 0, 0, _SECCOMP_RET_ERRNO | errno.EPERM),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *op) for op in program))
    sock_fprog = struct.pack("HP", len(program), ctypes.addressof(code))
    # Without SPEC_ALLOW, older kernels also slow a filtered process down, which would skew timings.
    flags = _SECCOMP_FILTER_FLAG_TSYNC | _SECCOMP_FILTER_FLAG_SPEC_ALLOW
    if _libc.prctl(*_longs(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)) or _libc.syscall(
        *_longs(numbers["seccomp"], _SECCOMP_SET_MODE_FILTER, flags), sock_fprog
    ):
        raise SandboxUnavailable(f"cannot install a seccomp filter: {_last_error()}")


def enter_private_network() -> None:
    """Move into a new network namespace, where only loopback exists, and bring that up.

    Call it before any thread starts (importing NumPy starts some): other threads would stay
    behind, and the kernel gives no user namespace to a process that has them.
    """
    uid, gid = os.geteuid(), os.getegid()
    try:
        if _libc.unshare(_CLONE_NEWNET):
            # A user namespace grants the missing privilege, over the new network alone.
            if _libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNET):
                raise OSError(_last_error())
            Path("/proc/self/setgroups").write_text("deny")
            Path("/proc/self/uid_map").write_text(f"{uid} {uid} 1")
            Path("/proc/self/gid_map").write_text(f"{gid} {gid} 1")
        with socket.socket() as sock:
            fcntl.ioctl(sock, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    except OSError as error:
        raise SandboxUnavailable(
            f"cannot make a network namespace: {error}. That takes CAP_SYS_ADMIN, or a process "
            "with one thread on a system that allows unprivileged user namespaces."
        ) from error


def count_threads_apart() -> None:
    """Make RLIMIT_NPROC bind this process, and count its threads alone.

    The limit is on a real user's threads, so the process takes a real user id that no other has. It
    keeps its effective one, and with that its access to files and to its peers.
    """
    try:
        os.setresuid(2**31 - os.getpid(), -1, -1)
    except OSError as error:
        raise SandboxUnavailable("only root can become a user with no other threads") from error
    _give_up(_CAP_SYS_ADMIN, _CAP_SYS_RESOURCE)


def forbid_locking_memory() -> None:
    """Leave no lockable memory, even to root."""
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, 0))
    _give_up(_CAP_IPC_LOCK)


def _give_up(*capabilities: int) -> None:
    """Drops capabilities in this thread, and so in the threads that it starts later."""
    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0)
    sets = (ctypes.c_uint32 * 6)()  # the first is the low half of the effective set
    failed = _libc.capget(header, sets)
    sets[0] &= ~sum(1 << capability for capability in capabilities)
    if failed or _libc.capset(header, sets):
        raise SandboxUnavailable(f"cannot give up capabilities: {_last_error()}")


def _longs(*values: int) -> list[ctypes.c_long]:
    """Variadic functions read whole registers, and ctypes would pass ints."""
    return [ctypes.c_long(value) for value in values]


def _last_error() -> str:
    return os.strerror(ctypes.get_errno())
