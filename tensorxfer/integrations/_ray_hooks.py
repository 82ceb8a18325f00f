"""Wraps private functions of Ray, so that the transport is available wherever Ray's own are.

Ray registers a custom transport only with actors, once each, and blocks the caller until that is
done. Here the submitter's options travel inside each function and actor class that Ray exports.
Loading them imports this module, which wraps the same functions in the worker. The transport, and
with it torch, is imported only when Ray first looks up a transport.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import pkgutil
import queue
import time
import uuid
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import ray

from tensorxfer.integrations._ray_settings import Options, inherit_if_first, settings

NAME = "TENSORXFER"
_MARK = "-tensorxfer-"  # in an actor class's hash, before the id of its options

_NO_TASKS = "tasks cannot send with tensorxfer unless they call register() themselves"
_NO_ACTORS = (
    "actors miss their creator's options, and plain or restarted ones cannot send with "
    "tensorxfer, unless they call register() in __init__"
)
_STALE_OPTIONS = (
    "an actor in a reused worker may get another task's options unless it passes its own to "
    "register() in __init__"
)
_NO_LOOKUP = (
    "tasks, plain actors and restarted actors cannot send with tensorxfer unless they call "
    "register() themselves"
)
_BLOCKS = ".remote() blocks until an actor that sends or receives with tensorxfer has started"

# The ids are random, because they reach Ray's logs and the options may hold a token.
_options_by_id: dict[str, Options] = {}
_starting: dict[object, Future[Any]] = {}  # by actor id
_wrapped: set[Callable[..., Any]] = set()
_transport_module = ""


def enable(transport_module: str) -> None:
    """Turns the wrappers on, and names the module that a worker imports to get the transport."""
    global _transport_module
    _transport_module = transport_module


# Passing options on


def _options_to_pass(*, without: str | None = None) -> tuple[str, Options]:
    inherit_if_first({})  # or a driver could later inherit options from its own descendants
    options = {name: value for name, value in settings.options.items() if name != without}
    for options_id, known in _options_by_id.copy().items():
        if known == options:
            return options_id, known
    options_id = uuid.uuid4().hex
    _options_by_id[options_id] = options
    return options_id, options


def _loader(options_id: str, options: Options, *, inherit: bool) -> Callable[[], None]:
    """Returns a function that is pickled by value, so that it runs even without tensorxfer."""
    transport_module = _transport_module

    def load() -> None:
        try:
            from tensorxfer.integrations._ray_hooks import _load
        except ImportError:
            return
        _load(transport_module, options_id, options, inherit)

    return load


def _load(transport_module: str, options_id: str, options: Options, inherit: bool) -> None:
    enable(transport_module)
    _options_by_id[options_id] = options
    if inherit:
        settings.inherited = options
    else:
        inherit_if_first(options)


class _CalledWhenUnpickled:
    def __init__(self, function: Callable[[], None]) -> None:
        self.function = function

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, ()


def _submit_task(submit: Any, task: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Ray exports a function once and workers cache it, so each set of options needs a copy."""
    with _warn_if_ray_changed(_NO_TASKS):
        options_id, options = _options_to_pass(without="port")  # many workers share a node
        copied_for, copied = getattr(task, "_tensorxfer_copy", (None, None))
        if copied_for != options_id:
            copied = copy.copy(task)
            vars(copied).pop("_tensorxfer_copy", None)
            _replace(
                copied,
                _function=_with_loader(task._function, _loader(options_id, options, inherit=True)),
                _uuid=uuid.uuid5(task._uuid, options_id),
                _last_export_cluster_and_job=None,
            )
            task._tensorxfer_copy = options_id, copied
        task = copied
    return submit(task, *args, **kwargs)


def _with_loader(function: Any, load: Callable[[], None]) -> Any:
    @functools.wraps(function)
    def with_options(*args: Any, **kwargs: Any) -> Any:
        load()
        return function(*args, **kwargs)

    return with_options


def _create_actor(create: Any, actor_class: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Each set of options gets an export of its own, which a restart loads again."""
    with _warn_if_ray_changed(_NO_ACTORS):
        metadata = actor_class.__ray_metadata__
        if not metadata.is_cross_language:
            options_id, options = _options_to_pass()
            # Whoever unpickles a handle loads the class too, and must keep its options.
            load = _loader(options_id, options, inherit=False)
            metadata.modified_class._tensorxfer_options = _CalledWhenUnpickled(load)
            old = metadata.actor_creation_function_descriptor
            if _options_id_of(old) != options_id:
                marked = old.function_hash.partition(_MARK)[0] + _MARK + options_id
                new = type(old)(old.module_name, old.function_name, old.class_name, marked)
                metadata = copy.copy(metadata)  # another thread may be creating an actor from it
                _replace(
                    metadata,
                    actor_creation_function_descriptor=new,
                    last_export_cluster_and_job=None,
                )
                actor_class.__ray_metadata__ = metadata
    return create(actor_class, *args, **kwargs)


def _find_function(find: Any, manager: Any, job_id: Any, descriptor: Any) -> Any:
    """A worker looks up an actor's constructor only when it becomes that actor."""
    with _warn_if_ray_changed(_STALE_OPTIONS):
        settings.inherited = _options_by_id.get(_options_id_of(descriptor), settings.inherited)
    return find(manager, job_id, descriptor)


def _options_id_of(descriptor: Any) -> str:
    """Empty unless it describes the constructor of a class that carries options."""
    return str(descriptor.function_hash.partition(_MARK)[2])


# Registering


def _register_defaults(register: Any) -> None:
    """Ray calls this before every lookup of a transport."""
    register()
    with contextlib.suppress(ImportError):  # without torch, Ray leaves out its own transports too
        importlib.import_module(_transport_module)


def _await_registration(wait: Any, manager: Any, actor: Any) -> None:
    """Returns at once if the actor registers by itself the only custom transport that there is.

    An actor without `enable_tensor_transport` is still awaited. Calls that were queued before it
    started arrive in any order, and a task that came first would block the receive of its argument.
    """
    with _warn_if_ray_changed(_BLOCKS):
        if actor._ray_enable_tensor_transport and _registers_itself(actor):
            transfers = manager._unmonitored_transfers
            transfers.put = functools.partial(_monitor_once_started, transfers)
            actor_id, registrations = actor._actor_id, manager.actor_id_to_transports_registered
            if actor_id not in registrations:
                manager.register_custom_transports_on_actor(actor)
            if (registration := registrations[actor_id]) is not True:
                _starting[actor_id] = started = registration.future()
                started.add_done_callback(lambda _: _starting.pop(actor_id, None))
                registrations[actor_id] = True
            return
    wait(manager, actor)


def _registers_itself(actor: Any) -> bool:
    util = ray.experimental.rdt.util
    return (
        _register_defaults in _wrapped
        and not ray._private.worker.global_worker.load_code_from_local  # Ray exports no classes
        and util.transport_manager_info.keys() <= {NAME, *util.DEFAULT_TRANSPORTS}
        and bool(_options_id_of(actor._ray_actor_creation_function_descriptor))
    )


def _monitor_once_started(transfers: queue.Queue[Any], transfer: Any) -> None:
    """Defers a transfer's deadline, or Ray would abort it while its receiver loads a model."""
    with _warn_if_ray_changed("Ray may abort a transfer to an actor that is slow to start"):
        if started := _starting.get(transfer.dst_actor._actor_id):
            seconds, replace = transfer.timeout - time.time(), transfer._replace
            started.add_done_callback(
                lambda _: queue.Queue.put(transfers, replace(timeout=time.time() + seconds))
            )
            return
    queue.Queue.put(transfers, transfer)


# Wrapping

_HOOKS: dict[str, tuple[Callable[..., Any], str]] = {
    "ray.remote_function:RemoteFunction._remote": (_submit_task, _NO_TASKS),
    "ray.actor:ActorClass._remote": (_create_actor, _NO_ACTORS),
    "ray._private.function_manager:FunctionActorManager.get_execution_info": (
        _find_function,
        _STALE_OPTIONS,
    ),
    "ray.experimental.rdt.util:_ensure_default_transports_registered": (
        _register_defaults,
        _NO_LOOKUP,
    ),
    "ray.experimental.rdt.rdt_manager:RDTManager.wait_until_custom_transports_registered": (
        _await_registration,
        _BLOCKS,
    ),
}


def _wrap(path: str, hook: Callable[..., Any]) -> None:
    original = pkgutil.resolve_name(path)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not _transport_module:
            return original(*args, **kwargs)
        return hook(original, *args, **kwargs)

    owner, _, name = path.replace(":", ".").rpartition(".")
    setattr(pkgutil.resolve_name(owner), name, wrapper)
    _wrapped.add(hook)


def _replace(target: Any, **attributes: Any) -> None:
    """Sets attributes, and raises AttributeError for one that Ray no longer has."""
    for name, value in attributes.items():
        getattr(target, name)
        setattr(target, name, value)


@contextlib.contextmanager
def _warn_if_ray_changed(consequence: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, ImportError) as error:
        warnings.warn(
            f"Ray {ray.__version__} has changed internals that tensorxfer relies on ({error}), "
            f"so {consequence}. Upgrade tensorxfer, or install Ray 2.61.",
            RuntimeWarning,
            stacklevel=3,
        )


for _path, (_hook, _consequence) in _HOOKS.items():
    with _warn_if_ray_changed(_consequence):
        _wrap(_path, _hook)
