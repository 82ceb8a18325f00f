"""A recipe for a value of each type that has a codec, and a check that one has arrived as it was.

A recipe takes a seed. Values of different seeds have the same structure, and differ in all else, so
one can be the `into` of another.
"""

import dataclasses
import enum
import functools
import io
import uuid
import warnings
import zoneinfo
from collections import Counter, UserDict, defaultdict, deque
from datetime import date, datetime, time, timedelta, timezone
from pathlib import Path, PurePosixPath, PureWindowsPath

import ml_dtypes
import numpy as np
import torch

import tensorxfer as tx
from tests.support.values import Step, address_of, assert_equal, assert_same, counting, noise

OFFERED = 40_000  # float32 elements that are too many to go inline
ADDRESS = f"tx1://{'a' * 32}@127.0.0.1:5/{'b' * 24}"

warnings.filterwarnings("ignore", ".*(beta state|prototype stage|deprecated|invariant checks).*")


@tx.register_type
class Colour(enum.IntEnum):
    RED = 1
    GREEN = 2


@tx.register_type
class Mode(enum.Enum):
    TRAIN = object()  # which is no value
    EVAL = "eval"


@tx.register_type
class Access(enum.Flag):
    READ = 1
    WRITE = 2


@tx.register_type
class Batch(UserDict):
    def __init__(self, data, note):
        super().__init__(data)
        self.note = note


@tx.register_type
@dataclasses.dataclass
class Table(dict):
    total: torch.Tensor
    missing: None = None


class Box:
    def __init__(self, content, label):
        self.content, self.label = content, label


class TorchNode(Box):
    pass


class JaxNode(Box):
    pass


tx.register_type(Box, lambda box: [box.content, box.label], lambda parts: Box(*parts))
torch.utils._pytree.register_pytree_node(
    TorchNode, lambda node: ([node.content], node.label), lambda one, label: TorchNode(*one, label)
)


@functools.cache
def define_late_classes():
    """These need libraries that are slow to import. Each process calls this before it receives."""
    import jax
    import tensordict

    jax.tree_util.register_pytree_node(
        JaxNode, lambda node: ([node.content], node.label), lambda label, one: JaxNode(*one, label)
    )

    @tensordict.tensorclass
    class Transition:
        observation: torch.Tensor
        task: str
        reward: torch.Tensor = None

    class Episode(tensordict.TensorClass):
        steps: Transition

    return Transition, Episode


def large(seed, *shape):
    return noise("torch", *(shape or [OFFERED]), seed=seed)


def plain(seed):
    return {
        "sets": [{seed, "a", (1, 2)}, set(), frozenset(range(seed + 1))],
        "deques": [deque([0.5] * (seed + 1), maxlen=9), deque()],
        "counter": Counter("abracadabra"[seed:]),
        "defaults": [defaultdict(factory, a=seed) for factory in (list, int, None, Counter)],
        "bytes": [bytearray(b"\0a" * seed), bytearray(range(256)) * (999 + seed)],
        "numbers": [complex(seed, -0.0), range(seed, 2**70, 3), np.s_[..., seed:None:-2]],
        "dates": [date(2000 + seed, 2, 28), timedelta(-seed, 5, 7), time(seed, 2, 3, 4, fold=1)],
        "times": [
            datetime(2024, 10, 27, 2, seed, 1, 999_999, zone, fold=1)
            for zone in (None, timezone.utc, timezone(timedelta(hours=-3), "X"), *zones())
        ],
        "paths": [Path(f"/a/{seed}\udc80"), PurePosixPath("b"), PureWindowsPath("c:/d")],
        "uuid": uuid.UUID(int=seed),
        "enums": [Colour(1 + seed % 2), Mode.TRAIN, Access.READ | Access.WRITE, Access(0)],
        "ours": [tx.Address(ADDRESS), tx.Ticket(f"{ADDRESS}/{seed + 1:016x}")],
    }


def zones():
    return [zoneinfo.ZoneInfo(key) for key in {"Europe/Paris"} & zoneinfo.available_timezones()]


def keys(seed):
    odd = (
        Colour.RED,
        frozenset("abcdef"),
        date.max,
        Path("x"),
        torch.int8,
        (Mode.EVAL, 1j),
        range(3),
    )
    return {key: counting(2, seed + i) for i, key in enumerate([*odd, Step(1, 2), Step(2, 1)])}


def torch_leaves(seed):
    return {
        "size": torch.Size([2] * seed),
        "kinds": [torch.bfloat16, torch.sparse_csr, torch.per_tensor_affine, torch.channels_last],
        "devices": [torch.device("cpu"), torch.device("cuda", seed)],
        "version": torch.__version__,
        "meta": torch.empty(2, 3 + seed, dtype=torch.float16, device="meta").T,
    }


def dtypes(seed):
    described = [
        "f4",
        ">i2",
        "U3",
        "M8[ns]",
        "O",
        "bfloat16",
        [("a", "O"), ("b", "f4", (seed + 1,))],
    ]
    strings = np.dtypes.StringDType(), np.dtypes.StringDType(na_object=None, coerce=False)
    return [*map(np.dtype, described), *strings, np.float32, ml_dtypes.bfloat16]


def checkpoint(seed):
    """As torch.load gives it."""
    torch.manual_seed(seed)
    model = torch.nn.Linear(200, 200)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 3, 5 + seed])
    model(torch.rand(200)).sum().backward()
    optimizer.step()
    state = [one.state_dict() for one in (model, optimizer, scheduler)]
    torch.save([*state, torch.get_rng_state(), {1j, seed}, bytearray(seed)], file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def results(seed):
    x = counting(OFFERED, seed)
    return [x.topk(OFFERED // 2), x.view(4, -1).max(0), torch.aminmax(x)]


def storages(seed):
    return [large(seed).clone().untyped_storage(), counting(3, seed).storage()]


def containers(seed):
    table = Table(counting(2, seed))
    table["row"] = large(seed)
    return [
        deque([large(seed), seed], maxlen=2 + seed),
        defaultdict(list, a=[large(seed + 1)]),
        Counter(a=counting(2, seed)),
        {counting(3, seed)},
        Batch({"ids": large(seed)}, f"note {seed}"),
        table,
        Box(large(seed), f"label {seed}"),
    ]


def pytrees(seed):
    define_late_classes()
    return [cls(large(seed), ("label", seed)) for cls in (TorchNode, JaxNode)]


def jagged(seed):
    make = torch.nested.nested_tensor_from_jagged
    offsets = torch.tensor([0, 7 + seed, 7 + seed, 5000])
    return [
        make(large(seed, 5000, 8), offsets),
        make(large(seed + 1, 5000), offsets, min_seqlen=0, max_seqlen=6000),
        make(large(seed, 5000, 2), offsets.int(), torch.tensor([seed, 0, 9], dtype=torch.int32)),
        make(large(seed, 5000, 3), offsets).transpose(1, 2),
        torch.nested.nested_tensor([counting(2 + seed), counting(5 - seed)], layout=torch.jagged),
        torch.nested.nested_tensor([large(seed, 9000, 2), large(seed, 3, 4)]),
    ]


def sparse(seed):
    dense = counting(40_000, seed + 1).view(200, 200)
    dense[2 * seed : 2 * seed + 2] = 0
    rows = torch.eye(30).roll(seed, 0) + torch.eye(30).roll(7 + seed, 0)
    return [
        dense.to_sparse(),
        dense.to_sparse(1),
        torch.sparse_coo_tensor([[seed, 0, seed]], counting(3, seed), [9]),  # not coalesced
        torch.zeros(0, 3).to_sparse(),
        dense.to_sparse_csr(),
        dense.to_sparse_csc(),
        dense.to_sparse_bsr(2),
        dense.to_sparse_bsc(2),
        torch.stack([dense, -dense]).to_sparse_csr(),
        rows.to_sparse_csr() @ rows.to_sparse_csr(),  # whose columns are out of order
    ]


def quantized(seed):
    x, scale = counting(90_000, seed).view(300, 300) % 97 / 10, 0.1 + seed
    scales, points = counting(300, seed + 1) / 100, torch.full([300], seed)
    return [
        torch.quantize_per_tensor(x, scale, seed, torch.qint8),
        torch.quantize_per_tensor(x, scale, seed, torch.qint32)[1:, ::2].T,
        torch.quantize_per_tensor(x[:3, :5], scale, seed, torch.quint4x2),
        torch.quantize_per_channel(x, scales.double(), points, 1, torch.quint8),
        torch.quantize_per_channel(x, scales, points.float(), 0, torch.quint8),
    ]


def objects(*elements, shape=-1):
    return np.fromiter(elements, object).reshape(shape)


def numpy_arrays(seed):
    data = noise("numpy", 200, 200, dtype="int32", seed=seed)
    strings = np.dtypes.StringDType(na_object=None)
    return [
        objects("a" * seed, None, [1] * seed, {seed: {2}}, (), date.max, shape=(2, 3)).T,
        objects(data, counting(3, seed), [data[0], seed]),
        objects(*(f"{seed}é\0🙂\udc80" * n for n in range(200)), shape=(2, -1)),
        objects("a" * 999, *["b" * 999] * 99, np.str_("c"), seed),
        objects(seed, shape=()),
        objects(shape=(0, 2)),
        np.array([["", "é" * seed], [None, "a\0"]], strings),
        np.ma.array(data.copy(), mask=data > seed, fill_value=seed, hard_mask=seed == 1),
        np.ma.array([1, seed], "int8", mask=[0, 1] if seed else np.ma.nomask),
        np.ma.array(objects("a", seed), mask=[seed, 0]),
        np.ma.masked,
        np.rec.fromarrays([data[0], data[1] > 0], names="a,b"),
        np.rec.fromarrays([objects("a" * seed, None), data[0, :2]], names="text,number"),
        np.array([(seed, [seed])], [("number", "f4"), ("any", "O")]),
    ]


def tensordicts(seed):
    from tensordict import TensorDict, UnbatchedTensor, lazy_stack

    transition, episode = define_late_classes()
    rows = [TensorDict(x=large(seed, n), task=f"task {seed} {n}") for n in (2, OFFERED)]
    rows[1]["only_here"] = counting(2, seed)
    steps = transition(large(seed, 2, OFFERED), f"task {seed}", batch_size=[2])
    return [
        lazy_stack(rows, stack_dim_name="env"),
        lazy_stack([TensorDict(x=counting(3, seed + n), batch_size=[3]) for n in range(2)], 1),
        TensorDict(tokens=jagged(seed)[0], reward=counting(3, seed), batch_size=[3]),
        TensorDict(table=UnbatchedTensor(counting(5, seed)), batch_size=[2]),
        steps,
        episode(steps.clone(), batch_size=[2]),
        lazy_stack([steps.clone(), steps.clone()]),
    ]


def random_keys(seed):
    import jax

    return [
        jax.numpy.bfloat16,
        jax.random.key(seed),
        jax.random.split(jax.random.key(seed, impl="rbg"), (2, 3)),
    ]


FILLABLE = [
    *(plain, keys, torch_leaves, checkpoint, results, storages, containers, pytrees),
    *(jagged, sparse, quantized, numpy_arrays, tensordicts),
]
RECIPES = [*FILLABLE, dtypes, random_keys]


def parts_of(value):
    """What a user can see of a value, in types that `assert_same` knows."""
    cls, package = type(value), type(value).__module__.partition(".")[0]
    if isinstance(value, type):
        return repr(value)
    if package == "tensordict" or hasattr(cls, "_is_tensorclass"):
        return cls, _tensordict_parts(value)
    if isinstance(value, torch.Tensor):
        return _tensor_parts(value)
    if isinstance(value, np.ndarray):
        return _array_parts(value)
    if isinstance(value, torch.UntypedStorage | torch.TypedStorage):
        return cls, value.tolist() if cls is torch.TypedStorage else _bytes_in(value)
    if package == "jaxlib":
        return value
    if package == "jax":
        import jax

        return str(value.dtype), np.asarray(jax.random.key_data(value))
    if isinstance(value, Box):
        return cls, parts_of(vars(value))
    if isinstance(value, dict | UserDict):
        others = (
            getattr(value, "default_factory", None),
            parts_of(sorted(getattr(value, "__dict__", {}).items())),
        )
        return cls, others, [(key, parts_of(one)) for key, one in value.items()]
    if isinstance(value, list | tuple | deque):
        return cls, getattr(value, "maxlen", None), [parts_of(one) for one in value]
    if isinstance(value, set) and any(map(torch.is_tensor, value)):
        return cls, list(value)
    return value if isinstance(value, set | frozenset | np.generic) else (value, repr(value))


def _bytes_in(storage):
    return torch.empty(0, dtype=torch.uint8).set_(storage)


def _tensordict_parts(value):
    if isinstance(value, torch.Tensor):
        return value._base_tensor()
    if hasattr(value, "tensordicts"):
        return value.batch_size, value.names, value.stack_dim, parts_of(value.tensordicts)
    if hasattr(value, "_non_tensordict"):
        data = value._non_tensordict.get("data")
        return parts_of(value._tensordict), parts_of(data)
    return value.batch_size, value.names, parts_of(dict(sorted(value.items())))


def _tensor_parts(value):
    if value.is_meta:
        return value.shape, value.stride(), value.dtype
    if value.layout == torch.jagged:
        indices = value.offsets(), value.lengths(), value._maybe_min_seqlen, value._maybe_max_seqlen
        return value._values, indices, [size if type(size) is int else "j" for size in value.shape]
    if value.is_nested:
        return list(value.unbind()), "nested"
    if value.is_sparse:
        return value._values(), value._indices(), value.shape, value.is_coalesced()
    if value.layout in (torch.sparse_csr, torch.sparse_bsr):
        return value.values(), value.crow_indices(), value.col_indices(), value.shape, value.layout
    if value.layout != torch.strided:
        return value.values(), value.ccol_indices(), value.row_indices(), value.shape, value.layout
    if value.is_quantized:
        return value.int_repr(), value.dequantize(), value.dtype, value.qscheme()
    return value


def _array_parts(value):
    if value is np.ma.masked:
        return "masked"
    if np.ma.isMaskedArray(value):
        return parts_of(value.data), value.mask, parts_of(value.fill_value), value.hardmask
    if value.dtype.hasobject:
        return type(value), value.dtype, value.shape, parts_of(value.ravel().tolist())
    return type(value), np.asarray(value)


def assert_arrived(got, expected):
    assert_same(parts_of(got), parts_of(expected))


def memory_of(value):
    """The address of each tensor in a value that is too large to go inline."""
    if isinstance(value, torch.Tensor) and value.is_quantized:
        return [value.data_ptr()]
    found = []

    def visit(part):
        if isinstance(part, list | tuple):
            for one in part:
                visit(one)
        elif isinstance(part, torch.Tensor | np.ndarray):
            is_index = str(part.dtype) in ("torch.int64", "bool")
            found.extend([address_of(part)] * (part.nbytes > 2**16 and not is_index))

    if isinstance(value, list):
        return [address for one in value for address in memory_of(one)]
    visit(parts_of(value))
    return found


def assert_filled(got, into, memory, expected):
    """The result is right, and it has the memory that `into` had before."""
    assert_arrived(got, expected)
    assert_equal(memory_of(got), memory, "the result's memory")
    assert_equal(memory_of(into), memory, "the memory of `into`")
