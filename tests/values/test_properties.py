"""Property tests over values, dtypes and layouts, for both the source and `into`."""

from collections import OrderedDict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import remote
from tests.support.tensors import MiB
from tests.support.values import (
    WAYS,
    Array,
    Layout,
    Rollout,
    Step,
    Target,
    assert_same,
    deliver,
    deliver_into,
)

SHARED_DTYPES = ["bool", "uint8", "int16", "bfloat16", "float32", "float64", "complex128"]
dtypes = st.sampled_from([*SHARED_DTYPES, "S3", "U17", ">i4"])
ways = st.sampled_from(WAYS)
seeds = st.integers(0, 2**32)
small_shapes = st.lists(st.integers(0, 6), max_size=5).map(tuple)


@st.composite
def large_shapes(draw, itemsize):
    """Around a megabyte, so that chunks end mid-row, with whole vector blocks and ragged edges."""
    sides = st.sampled_from([8, 24, 31, 32, 33, 64, 200, 257])
    inner = [draw(sides), draw(st.sampled_from([1, 3])), draw(sides)]
    size = draw(st.integers(MiB // 2, 3 * MiB // 2)) // itemsize
    outer = size // (inner[0] * inner[1] * inner[2]) + 1
    return tuple(draw(st.permutations([outer, *inner])))


@st.composite
def arrays(draw, dtype, shape, *, writable=False):
    library = draw(st.sampled_from(["numpy", "torch"] if dtype in SHARED_DTYPES else ["numpy"]))
    steps = [1, 1, 1, 2] + ([-1, -2] if library == "numpy" else []) + ([] if writable else [0])
    layout = Layout(
        order=tuple(draw(st.permutations(range(len(shape))))),
        steps=tuple(draw(st.sampled_from(steps)) for _ in shape),
        margin=draw(st.sampled_from([0, 1, 8])),
        skew=draw(st.integers(0, 1)) if library == "numpy" else 0,
    )
    return Array(library, dtype, shape, layout, draw(seeds))


def targets_for(source):
    return arrays(source.dtype, source.shape, writable=True)


plain = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
keys = st.text(max_size=3) | st.integers() | st.tuples(st.binary(max_size=2), st.none())
small_arrays = st.tuples(dtypes, small_shapes).flatmap(lambda drawn: arrays(*drawn))
recipes = st.recursive(
    st.booleans().flatmap(lambda is_leaf: plain if is_leaf else small_arrays),
    lambda inner: st.one_of(
        st.lists(inner, min_size=1, max_size=4),
        st.lists(inner, max_size=4).map(tuple),
        st.dictionaries(keys, inner, min_size=1, max_size=4),
        st.dictionaries(keys, inner, max_size=4).map(OrderedDict),
        st.builds(Step, inner, inner),
        st.builds(Rollout, inner),
    ),
    max_leaves=12,
)


def map_arrays(function, value, order=list):
    """The same structure with each Array replaced, and each dict's items put in `order`."""

    def visit(node):
        if isinstance(node, Array):
            return function(node)
        if isinstance(node, dict):
            return type(node)((key, visit(item)) for key, item in order(node.items()))
        if isinstance(node, Step):
            return Step(*map(visit, node))
        if isinstance(node, Rollout):
            return Rollout(visit(node.steps))
        return type(node)(map(visit, node)) if isinstance(node, list | tuple) else node

    return visit(value)


def build(recipe):
    """Equal Arrays become one tensor, and so are tied."""
    built = {}
    return map_arrays(lambda array: built.setdefault(array, array()), recipe)


@pytest.fixture(params=[0, 40, 2**16], ids="inline_bytes={}".format)
def sender(request, peer):
    return peer(inline_bytes=request.param)


@settings(max_examples=40)
@given(recipe=recipes, repeats=st.integers(1, 2), way=ways)
def test_any_value_arrives_as_it_was(sender, b, recipe, repeats, way):
    deliver(sender, b, lambda: build([recipe] * repeats), way=way)


@settings(max_examples=40)
@given(recipe=recipes, repeats=st.integers(1, 2), way=ways, data=st.data())
def test_any_value_fills_a_value_of_its_structure(sender, b, recipe, repeats, way, data):
    sources = [recipe] * repeats
    targets = map_arrays(lambda source: data.draw(targets_for(source)), sources, order=reversed)

    def into():
        remote.kept.targets = []
        return map_arrays(target, targets)

    def target(recipe):
        remote.kept.targets.append(Target(recipe))
        return remote.kept.targets[-1].array

    def check(got):
        remaining = iter(remote.kept.targets)

        def filled(source):
            target = next(remaining)
            target.assert_holds(source)
            return target.array

        backwards = map_arrays(filled, sources, order=reversed)
        assert_same(got, map_arrays(None, backwards, order=reversed))

    deliver(sender, b, lambda: build(sources), check, into=into, way=way)


@settings(max_examples=60)
@given(sources=st.lists(small_arrays, max_size=4), way=ways, data=st.data())
def test_small_layouts_write_their_elements_and_nothing_else(sender, b, sources, way, data):
    deliver_into(sender, b, sources, [data.draw(targets_for(one)) for one in sources], way)


@settings(max_examples=80)
@given(dtype=dtypes | st.sampled_from(["bfloat16", "float32"]), way=ways, data=st.data())
def test_large_layouts_write_their_elements_and_nothing_else(a, b, dtype, way, data):
    shape = data.draw(large_shapes(Array("numpy", dtype, ()).itemsize))
    source = data.draw(arrays(dtype, shape))
    deliver_into(a, b, [source], [data.draw(targets_for(source))], way)
