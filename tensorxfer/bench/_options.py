"""Parses and checks the command line."""

import argparse
import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import tensorxfer as tx
from tensorxfer.bench._array_ops import LIBRARIES
from tensorxfer.bench._devices import CPU, parse_device
from tensorxfer.bench._errors import UsageError
from tensorxfer.bench._listen import parse_location
from tensorxfer.bench._sizes import parse_size
from tensorxfer.bench._soak.processes import SURVIVORS
from tensorxfer.bench._weights.member import DELTAS
from tensorxfer.bench.workloads import ALL_WORKLOADS

_DESCRIPTION = """\
Measures tensorxfer between two processes, and checks the bytes. With no arguments it sweeps
sizes on this host. Sizes look like 80, 4k, 16M or 1.5GiB; every unit is a power of 1024."""
_FORMS = "[flags]", "doctor", "weights [flags]", "soak [--weights] [flags]"
_SOAK_FLAGS = {"messages", "kills", "processes", "seed", "weights"}
_JOB_DEFAULTS = {"size": 2**25, "trainers": 2, "workers": 4, "changed": 0.01, "steps": 5}
_SOAK_JOB_DEFAULTS = {**_JOB_DEFAULTS, "size": 2**23, "trainers": 3, "workers": 6, "steps": 200}
_JOB_FLAGS = {*_JOB_DEFAULTS, "tp"}


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    try:  # the flags of weights would make abbreviations such as --step and --work ambiguous
        options = _parser(with_weights=False).parse_args(argv, parser.parse_args([]))
    except UsageError:
        options = parser.parse_args(argv)
    given = {name for name, value in vars(options).items() if value != parser.get_default(name)}
    if options.command == "doctor" and given != {"command"}:
        raise UsageError("doctor takes no flags: it tries every route.")
    options.peer_device = options.peer_device or options.device
    if options.command == "weights" or (options.command == "soak" and options.weights):
        _complete_job(options, given - {"command"})
        return options
    if misplaced := given & {*_JOB_FLAGS, "deltas"}:
        raise UsageError(f"--{min(misplaced)} goes with the weights command.")
    if options.command == "soak":
        if given - {"command", "backend", "json", "timeout", *_SOAK_FLAGS}:
            raise UsageError("soak takes only its own flags, --backend, --json and --timeout.")
        if options.kills and options.processes == SURVIVORS:
            raise UsageError("two processes are never killed: give more, or --kills 0.")
    elif misplaced := given & _SOAK_FLAGS:
        raise UsageError(f"--{min(misplaced)} goes with the soak command.")
    if options.listen and given - {"listen", "backend"}:
        raise UsageError("--listen takes only --backend. The other flags go with --connect.")
    if options.workloads:
        if given & {"minbytes", "maxbytes", "stepfactor"}:
            raise UsageError("a workload has its own sizes: leave out -b, -e and -f.")
        options.workloads = list(dict.fromkeys(n for names in options.workloads for n in names))
    return options


def _complete_job(options: argparse.Namespace, given: set[str]) -> None:
    """Checks the flags of `weights` or `soak --weights`, and gives each its default."""
    is_soak = options.command == "soak"
    if is_soak:
        name, own = "soak --weights", {*_JOB_FLAGS, "weights", "kills", "seed", "json", "timeout"}
    elif options.connect is not None:
        name, own = "weights --connect", {"connect", "library", "device"}
    else:
        name = "weights"
        own = {*_JOB_FLAGS, "deltas", "library", "device", "listen", "json", "timeout"}
    if misplaced := given - own - {"backend"}:
        flag = min(misplaced).replace("workloads", "workload")
        flag = flag if flag == "warmup_iters" else flag.replace("_", "-")
        hint = " The job's flags go with --listen." if name == "weights --connect" else ""
        raise UsageError(f"{name} does not take --{flag}.{hint}")
    for flag, default in (_SOAK_JOB_DEFAULTS if is_soak else _JOB_DEFAULTS).items():
        if flag not in given:
            setattr(options, flag, default)
    options.deltas = options.deltas or "auto"
    options.tp = options.tp or (1 if options.workers % 2 else 2)
    if options.workers % options.tp:
        raise UsageError(f"--workers {options.workers} is not a multiple of --tp {options.tp}.")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message.rstrip('.')}. See --help.")


def _parser(with_weights: bool = True) -> argparse.ArgumentParser:
    workloads = (f"  {w.name:<9}{w.summary}" for w in ALL_WORKLOADS.values())
    parser = _Parser(
        prog="tensorxfer-bench",
        usage="\n       ".join(f"%(prog)s {form}" for form in _FORMS),
        description=_DESCRIPTION,
        epilog="\n".join(["workloads:", *workloads]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=with_weights,
    )
    parser.add_argument(
        "command",
        nargs="?",
        choices=["doctor", "weights", "soak"],
        help="doctor tries each route, and says why any fails; "
        "weights times weight sync from trainer ranks to workers; "
        "soak checks long, mixed traffic among processes that are killed and replaced",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {tx.__version__}")

    def group(title: str) -> Callable[..., None]:
        arguments = parser.add_argument_group(title)

        def add(
            flags: str, metavar: str, read: Callable[[str], Any], text: str, **more: Any
        ) -> None:
            arguments.add_argument(
                *flags.split(), metavar=metavar, type=_keeping_message(read), help=text, **more
            )

        return add

    add = group("as in nccl-tests")
    add("-b --minbytes", "SIZE", parse_size, "the first size (8)")
    add("-e --maxbytes", "SIZE", parse_size, "the largest size (128M)")
    add("-f --stepfactor", "X", _above(1), "the factor between sizes (2)")
    add("-n --iters", "N", _count(1), "timed rounds of each size (as many as fit in 0.25 s)")
    add("-w --warmup_iters", "N", _count(0), "rounds before those (as many as fit in 0.03 s)")
    add("-c --check", "N", _count(0), "checked rounds after them; 0 for none (1)", default=1)

    add = group("what to measure")
    routes = "auto, shm, tcp, ucx, nixl, cuda_ipc or nccl"
    add("--backend", "NAME", str, f"{routes} ($TENSORXFER_BACKEND, or auto)")
    libraries = "numpy, torch or cupy (numpy; for a GPU, torch or else cupy)"
    add("--library", "NAME", str, libraries, choices=LIBRARIES)
    add("--device", "DEVICE", parse_device, "the sender's: cpu, cuda or cuda:N (cpu)", default=CPU)
    add("--peer-device", "DEVICE", parse_device, "the receiver's (the same)")
    several = {"nargs": "+", "action": "extend", "dest": "workloads"}
    add("--workload", "NAME", _workloads, "those below, or all, in place of a sweep", **several)

    add = group("results")
    add("--json", "FILE", str, "write the results as JSON; - for stdout")
    add("--plot", "FILE", str, "draw them, as .png, .svg or .pdf")
    add("--min-gbps", "X", _above(0, or_equal=True), "fail unless the fastest row reaches this")

    add = group("two hosts")
    bare = {"nargs": "?", "const": (None, 0)}
    add("--listen", "HOST[:PORT]", parse_location, "receive one run (on loopback)", **bare)
    add("--connect", "ADDRESS", str, "send to a listener: what it printed, or HOST:PORT")
    add("--timeout", "SECONDS", _above(0), "how long to wait for the receiver (60)", default=60.0)

    add = group("soak, which also takes --backend, --json and --timeout")
    add("--messages", "N", _count(1), "how many to check, at least (100000)", default=100_000)
    add("--kills", "N", _count(0), "how many processes to kill and replace (20)", default=20)
    add("--processes", "N", _count(SURVIVORS), "how many run at a time (4)", default=4)
    add("--seed", "N", _count(0), "decides what is sent (0)", default=0)
    if not with_weights:
        return parser
    text = (
        "soak weight sync, with --kills faults; takes the flags of weights from --size to --steps"
    )
    parser.add_argument("--weights", action="store_true", help=text)

    add = group("weights, which also takes the flags for two hosts, --backend, --device and --json")
    add("--size", "SIZE", parse_size, "the model's, in float16 (32M)")
    add("--trainers", "N", _count(1), "how many trainer ranks (2)")
    add("--workers", "N", _count(1), "how many workers (4)")
    add("--tp", "N", _count(1), "how many workers share one model (2; 1 if they are odd in number)")
    add("--changed", "SHARE", _share, "the share of elements that a step changes (0.01)")
    add("--steps", "N", _count(1), "how many versions to publish (5)")
    add("--deltas", "WHEN", str, "auto, on or off (auto)", choices=DELTAS)
    return parser


def _keeping_message(read: Callable[[str], Any]) -> Callable[[str], Any]:
    """argparse would replace a ValueError's message with the name of the function."""

    def convert(text: str) -> Any:
        try:
            return read(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def _count(least: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise ValueError(f"{text!r} is not a whole number of at least {least}")
        return int(text)

    return read


def _above(bound: int, or_equal: bool = False) -> Callable[[str], float]:
    def read(text: str) -> float:
        try:
            number = float(text)
        except ValueError:
            number = math.nan
        if not (bound < number < math.inf or (or_equal and number == bound)):
            relation = "of at least" if or_equal else "above"
            raise ValueError(f"{text!r} is not a number {relation} {bound}")
        return number

    return read


def _share(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (share := float(text[:-1]) / 100 if text.endswith("%") else float(text)) <= 1:
            return share
    raise ValueError(f"{text!r} is not a share from 0 to 1, such as 0.01 or 1%")


def _workloads(text: str) -> list[str]:
    names = [name.strip() for name in text.lower().split(",")]
    for name in names:
        if name not in (*ALL_WORKLOADS, "all"):
            raise ValueError(f"{name!r} is not one of {', '.join(ALL_WORKLOADS)} or all")
    return list(ALL_WORKLOADS) if "all" in names else names
