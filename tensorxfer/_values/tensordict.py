"""Splits and rebuilds a TensorDict, for tensorxfer._values.containers."""

from __future__ import annotations

from typing import Any

from tensordict import NonTensorData, NonTensorStack, TensorDict


def split(container: Any) -> tuple[dict[str, Any], Any]:
    cls = type(container)
    if cls not in (TensorDict, NonTensorData, NonTensorStack):
        raise TypeError(f"is a {cls.__name__}. Pass its .to_tensordict().")
    attributes: dict[str, Any] = {"type": cls.__name__, "batch_size": list(container.batch_size)}
    if cls is NonTensorData:
        return attributes, container.data
    if cls is NonTensorStack:
        return {**attributes, "stack_dim": container.stack_dim}, list(container.tensordicts)
    attributes["names"] = list(container.names) if any(container.names) else None
    attributes["on_device"] = container.device is not None
    return attributes, dict(container.items())


def join(attributes: dict[str, Any], contents: Any) -> Any:
    if attributes["type"] == "NonTensorData":
        return NonTensorData(data=contents, batch_size=attributes["batch_size"])
    if attributes["type"] == "NonTensorStack":
        return NonTensorStack(*contents, stack_dim=attributes["stack_dim"])
    # The TensorDict's device is the one on which its entries have arrived.
    devices = {one.device for one in contents.values() if getattr(one, "device", None)} or {"cpu"}
    return TensorDict(
        contents,
        batch_size=attributes["batch_size"],
        names=attributes["names"],
        device=devices.pop() if attributes["on_device"] and len(devices) == 1 else None,
    )


def update_if_leaf(target: Any, source: Any) -> bool:
    """Writes a NonTensorData in place, so that a TensorDict that shares it sees that too.
    Any other target is only made ready for its leaves to be written."""
    if type(target) is NonTensorData:
        data = source.tolist() if type(source) is NonTensorStack else source
        data = source.data if type(source) is NonTensorData else data
        target.update_(NonTensorData(data=data, batch_size=target.batch_size))
        return True
    if type(target) is NonTensorStack:
        # One object may stand at several positions, which are about to get different values.
        seen = set()
        for position, element in enumerate(target.tensordicts):
            if id(element) in seen:
                target.tensordicts[position] = element.clone()
            seen.add(id(element))
    return False
