"""Codecs for TensorDicts, their lazy stacks and non-tensor entries, and tensorclasses."""

from __future__ import annotations

import functools
from typing import Any

import tensordict
from tensordict import LazyStackedTensorDict, NonTensorData, NonTensorStack, TensorDict

from tensorxfer._values.codecs import pytrees
from tensorxfer._values.codecs.interface import Codec, Container, by_name, class_named, name_of

_TENSORCLASS = "tensorclass:"


def _names_of(container: Any) -> list[str | None] | None:
    return list(container.names) if any(container.names) else None


def _flatten_tensordict(container: Any) -> Container:
    attributes = list(container.batch_size), _names_of(container), container.device is not None
    return Container(dict(container.items()), attributes)


def _unflatten_tensordict(entries: dict[str, Any], attributes: Any) -> Any:
    batch_size, names, on_device = attributes
    # The TensorDict's device is the one on which its entries have arrived.
    devices = {one.device for one in entries.values() if getattr(one, "device", None)} or {"cpu"}
    device = devices.pop() if on_device and len(devices) == 1 else None
    return TensorDict(entries, batch_size=batch_size, names=names, device=device)


def _flatten_stack(stack: Any) -> Container:
    attributes = stack.stack_dim, list(stack.batch_size), stack._td_dim_name
    is_lazy = type(stack) is LazyStackedTensorDict
    signature = f"a lazy stack along dimension {stack.stack_dim}" if is_lazy else None
    return Container(list(stack.tensordicts), attributes, signature)


def _unflatten_stack(cls: type, members: list[Any], attributes: Any) -> Any:
    stack_dim, batch_size, name = attributes
    # With no members, the constructor takes the batch size of those to come.
    options = (
        {} if members else {"batch_size": batch_size[:stack_dim] + batch_size[stack_dim + 1 :]}
    )
    return cls(*members, stack_dim=stack_dim, stack_dim_name=name, **options)


def _flatten_non_tensor(entry: Any) -> Container:
    return Container(entry.data, list(entry.batch_size))


def _unflatten_non_tensor(cls: type, data: Any, batch_size: list[int]) -> Any:
    return cls(data=data, batch_size=batch_size)


def _fill_non_tensor(target: Any, received: Any, _: set[int]) -> Any:
    """Writes in place, so that every TensorDict that shares the entry sees that."""
    data = received.tolist() if type(received) is NonTensorStack else received
    data = received.data if isinstance(received, _NON_TENSORS) else data
    target.update_(type(target)(data=data, batch_size=target.batch_size))
    return received


def _fill_non_tensor_stack(target: Any, received: Any, written: set[int]) -> Any:
    """One object may stand at several positions, which have just been given different values."""
    members = target.tensordicts
    values = received.tensordicts if type(received) is NonTensorStack else received
    seen = set()
    for position, member in enumerate(members if type(values) is list else ()):
        if id(member) in seen:
            members[position] = member.clone()
        seen.add(id(member))
        fill = _fill_non_tensor_stack if type(member) is NonTensorStack else _fill_non_tensor
        fill(members[position], values[position], written)
    return received


def _flatten_tensorclass(instance: Any) -> Container:
    state = instance.__getstate__()
    return Container(state["tensordict"], state["non_tensordict"])


def _unflatten_tensorclass(cls: Any, entries: Any, others: dict[str, Any]) -> Any:
    if not isinstance(entries, tensordict.TensorDictBase):
        raise TypeError(f"the entries of a {cls.__name__} are no TensorDict")
    if unknown := {*entries.keys(), *others} - set(cls.__expected_keys__):
        raise ValueError(f"{name_of(cls)} has the fields {sorted(unknown)} there, but not here")
    instance = cls.__new__(cls)  # as pickle does: __post_init__ has already run at the sender
    instance.__setstate__({"tensordict": entries, "non_tensordict": others})
    return instance


def _fill_tensorclass(target: Any, received: Any, _: set[int]) -> Any:
    if type(received) is type(target):
        target._non_tensordict.update(received._non_tensordict)
    return received


def _tensorclass_codec(cls: type) -> Codec:
    unflatten = functools.partial(_unflatten_tensorclass, cls)
    return Codec(_TENSORCLASS + name_of(cls), _flatten_tensorclass, unflatten, _fill_tensorclass)


def _stack_codec(cls: type, fill: Any = None) -> Codec:
    return Codec(cls.__name__, _flatten_stack, functools.partial(_unflatten_stack, cls), fill)


def _non_tensor_codec(cls: type) -> Codec:
    unflatten = functools.partial(_unflatten_non_tensor, cls)
    return Codec(cls.__name__, _flatten_non_tensor, unflatten, _fill_non_tensor)


_NON_TENSORS = NonTensorData, getattr(tensordict, "MetaData", NonTensorData)
_BY_CLASS = {
    TensorDict: Codec("TensorDict", _flatten_tensordict, _unflatten_tensordict),
    LazyStackedTensorDict: _stack_codec(LazyStackedTensorDict),
    NonTensorStack: _stack_codec(NonTensorStack, _fill_non_tensor_stack),
    **{cls: _non_tensor_codec(cls) for cls in _NON_TENSORS},
}
if hasattr(getattr(tensordict, "UnbatchedTensor", None), "_base_tensor"):
    _BY_CLASS[tensordict.UnbatchedTensor] = Codec(
        "UnbatchedTensor", lambda entry: entry._base_tensor(), tensordict.UnbatchedTensor
    )
_BY_NAME = by_name(*_BY_CLASS.values())


def codec_for(value: Any) -> Codec | None:
    cls = type(value)
    if cls in _BY_CLASS:
        return _BY_CLASS[cls]
    if cls.__name__.startswith("MetaData["):  # a class that is made for each type of data
        return _BY_CLASS[tensordict.MetaData]
    if isinstance(value, tensordict.TensorDictBase):
        raise TypeError(f"is a {cls.__name__}. Pass its .to_tensordict().")
    return _tensorclass_codec(cls) if getattr(cls, "_is_tensorclass", False) else None


def codec_named(name: str) -> Codec | None:
    if not name.startswith(_TENSORCLASS):
        return _BY_NAME.get(name)
    # Defining a tensorclass adds it to torch's pytrees.
    classes = [cls for cls in list(pytrees.registry("torch")) if hasattr(cls, "_is_tensorclass")]
    if cls := class_named(name := name.removeprefix(_TENSORCLASS), classes):
        return _tensorclass_codec(cls)
    raise TypeError(f"it holds a {name}; import or define that tensorclass here too")
