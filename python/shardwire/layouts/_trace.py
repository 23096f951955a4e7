"""The layout of any engine, from the engine's own loader."""

import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from shardwire._arguments import Shape, flag, integers, text
from shardwire._errors import Error, InvalidArgument, Unsupported
from shardwire._parts import Part, Staged
from shardwire._results import KeyInfo
from shardwire._tensors.dtypes import dtype_name

Loader = Callable[[Iterable[tuple[str, Any]]], object]


class _Calls:
    """Regroups staged tensors, as they arrive, into the calls that the loader needs."""

    def __init__(
        self, loader: Loader, calls: Sequence[Sequence[str]], kept: Collection[str], merge: bool
    ) -> None:
        self._loader, self._calls, self._kept, self._merge = loader, calls, kept, merge
        self._call_of = {key: index for index, keys in enumerate(calls) for key in keys}
        self._waiting: dict[int, list[tuple[str, Any]]] = {}

    def add(self, group: Iterable[tuple[str, Any]]) -> None:
        import torch

        tensors, ready = dict(group), []
        for key, tensor in tensors.items():
            if key not in self._call_of:
                raise InvalidArgument(f"'{key}' is not among the staged keys")
            keys = self._calls[index := self._call_of[key]]
            # Starting afresh at the first key drops what a failed pull left of another version.
            arrived = [] if key == keys[0] else self._waiting.get(index, [])
            self._waiting.pop(index, None)
            if key != keys[len(arrived)]:
                raise InvalidArgument(f"give '{keys[len(arrived)]}' before '{key}'")
            outlives_group = key in self._kept or keys[-1] not in tensors
            arrived.append((key, tensor.clone() if outlives_group else tensor))
            if len(arrived) == len(keys):
                ready.append(arrived)
            else:
                self._waiting[index] = arrived
        if self._merge and ready:
            ready = [[pair for call in ready for pair in call]]
        with torch.no_grad():
            for call in ready:
                self._loader(iter(call))


class Trace:
    """What a loader does with each key. Every key has Parts, or is staged, or is ignored."""

    parts: list[Part]
    """Views of the engine's weights, with the slices that the loader would copy into them."""
    staged: dict[str, str]
    """The keys that must go through `load`, in the order that it needs, each with the reason."""
    ignored: list[str]
    """The keys that the loader takes nothing from on this rank."""
    untraced: list[str]
    """The staged keys for which even the destination is unknown."""
    written: list[Any]
    """Each view that the loader writes for the other keys, to find weights that it leaves out."""
    padding: list[tuple[Any, Any]]
    """Views that the loader fills with a number, and that number. Unless `fills_padding` was
    set they hold it already, and need it again only if the engine discards its memory."""
    _calls: _Calls

    @property
    def destinations(self) -> list[Part]:
        """What to `subscribe` to, with `load=load`: the Parts, and a `Staged` for each other."""
        return [*self.parts, *map(Staged, self.staged)]

    def load(self, group: Iterable[tuple[str, Any]]) -> None:
        """Gives whole staged tensors to the loader. They may come in groups of any size.

        It copies those that must wait for a later key, and those that the loader keeps.
        """
        self._calls.add(group)

    def __repr__(self) -> str:
        counts = len(self.parts), len(self.staged), len(self.ignored)
        return "<Trace: {} parts, {} staged keys, {} ignored>".format(*counts)


def _named(keys: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(keys, Mapping):
        return keys.items()
    listed = list(keys) if isinstance(keys, Iterable) else [keys]
    if all(isinstance(each, KeyInfo) for each in listed):
        shares = {info.key.rpartition("/")[0] for info in listed}
        if len(shares) > 1:
            raise InvalidArgument(f"list the keys of one share, not of {sorted(shares)[:2]}")
        return [(info.key.rpartition("/")[2], info) for info in listed]
    if all(isinstance(each, tuple) and len(each) == 2 for each in listed):
        return listed
    raise InvalidArgument(
        "keys must map each name to a (dtype, shape) or a tensor, or be what client.list returns"
    )


def _type_of(value: Any) -> tuple[Any, Shape]:
    import torch

    if hasattr(value, "dtype") and hasattr(value, "shape"):
        value = value.dtype, value.shape
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise InvalidArgument(f"give a (dtype, shape) or a tensor, not {value!r}")
    name, shape = dtype_name(value[0]), integers(value[1], "shape")
    if not hasattr(torch, name):
        raise Unsupported(f"torch has no {name}")
    if any(size < 0 for size in shape):
        raise InvalidArgument(f"the shape {shape} has a negative size")
    return getattr(torch, name), shape


def _types_of(keys: Any) -> dict[str, tuple[Any, Shape]]:
    types = {}
    for key, value in _named(keys):
        if text(key, "a key") in types:
            raise InvalidArgument(f"the key '{key}' is given twice")
        try:
            types[key] = _type_of(value)
        except Error as error:
            raise type(error)(f"cannot trace '{key}': {error}") from None
    return types


def trace(
    load_weights: Loader,
    keys: Mapping[str, Any] | Iterable[KeyInfo] | Iterable[tuple[str, Any]],
    *,
    cast: bool = False,
    incremental: bool = False,
    fills_padding: bool = False,
) -> Trace:
    """Runs a PyTorch loader on stand-ins for `keys`, to learn where it would copy each of them.

    `load_weights` takes an iterable of (name, tensor), and writes the engine's weights. Here its
    writes are recorded and not made. `keys` maps each name to a (dtype, shape) or to anything that
    has both, or is what `client.list("NAME/")` returns.

    With `cast`, a copy between float types of 16 bits or more is a Part too, which needs a
    subscription with `cast=True`.

    `incremental` promises that the loader gives the same weights however the keys are ordered and
    divided among calls. A key whose values it looks at is then staged alone. Otherwise such a
    loader gets every key, in one call, with a warning.

    `fills_padding` promises that the caller fills `Trace.padding`. Otherwise a key is staged if
    padding that the loader fills beside it has other values now.
    """
    if not callable(load_weights):
        raise InvalidArgument(f"load_weights must be a function, not {type(load_weights).__name__}")
    if hasattr(load_weights, "state_dict"):
        raise InvalidArgument("give the model's loader, such as model.load_weights, not the model")
    from shardwire.layouts._tracing.planning import plan
    from shardwire.layouts._tracing.verdict import Options

    types = _types_of(keys)
    options = Options(
        flag(cast, "cast"), flag(incremental, "incremental"), flag(fills_padding, "fills_padding")
    )
    found = plan(load_weights, types, options)
    if found.failure:
        warnings.warn(
            f"every key is staged, and all will be in memory at once: {found.failure}", stacklevel=2
        )
    traced = Trace()
    traced.parts, traced.written, traced.padding = found.parts, found.written, found.padding
    traced.untraced = [key for key in types if key in found.untraced]
    traced.staged = {key: found.reasons[key] for keys in found.calls for key in keys}
    used = {part.key for part in found.parts} | traced.staged.keys()
    traced.ignored = [key for key in types if key not in used]
    traced._calls = _Calls(load_weights, found.calls, found.kept, merge=incremental)
    return traced
