"""Stands in for torch's operations while a loader runs, and records what they would write."""

import functools
import threading
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from shardwire._arguments import Shape
from shardwire._errors import Unsupported
from shardwire.layouts._tracing.geometry import Region, region_of
from shardwire.layouts._tracing.recording import Read, Recording, Write
from shardwire.layouts._tracing.stand_ins import (
    Content,
    Keys,
    Origin,
    StandIn,
    map_tensors,
    strided,
    tensors_in,
)

aten = torch.ops.aten
_CPU, _META = torch.device("cpu"), torch.device("meta")
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
_SHAPE_ONLY = {"empty_like", "zeros_like", "ones_like", "full_like", "is_pinned", "is_same_size"}
_SHAPE_ONLY |= {"new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"}
_RESHAPES_IN_PLACE = {"squeeze_", "unsqueeze_", "t_", "transpose_"}
_MOST_VALUES_HASHED = 64


class ValuesNeeded(Exception):
    """Ends a run of the loader that cannot go on with stand-ins."""


class _Operation(NamedTuple):
    name: str
    is_view: bool
    changes_view: bool
    is_known: bool
    """It is torch's own, so its schema tells all that it changes."""
    written: tuple[tuple[int, str], ...]
    """The position and name of each argument that it writes."""
    results: int


@functools.cache
def _operation(func: Any) -> _Operation:
    name, schema = func.overloadpacket.__name__, func._schema
    written = [
        (position, argument.name)
        for position, argument in enumerate(schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
    is_known = func.namespace == "aten"
    is_view = is_known and not written and (func.is_view or name in _UNDECLARED_VIEWS)
    changes_view = torch.Tag.inplace_view in func.tags
    return _Operation(name, is_view, changes_view, is_known, tuple(written), len(schema.returns))


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether its memory is just what its strides say, unlike a DTensor's or a quantised one's."""
    return (
        type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
    )


def _memory(tensor: torch.Tensor) -> tuple[Hashable, int]:
    """The address space and address of a plain tensor's storage."""
    storage = tensor.untyped_storage()
    address = 0 if tensor.is_meta else storage.data_ptr()
    return (tensor.device, address) if address else (storage._cdata, 0)


def _region(tensor: torch.Tensor) -> Region:
    return region_of(*_memory(tensor), strided(tensor), tensor.element_size())


def _twin(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, StandIn):
        return tensor.twin
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)


class _Place(threading.local):
    key: str | None = None


class Recorder:
    """An operation really runs only if it needs no key's values and changes no older memory."""

    def __init__(self) -> None:
        self.recording = Recording()
        self.place = _Place()
        """The key that the loader is at, on each thread."""
        self.is_open = True
        self._contents: weakref.WeakSet[Content] = weakref.WeakSet()
        self._temporaries: set[tuple[Hashable, int]] = set()
        self._written_temporaries: list[torch.Tensor] = []
        """Held, so that no later tensor gets the address of one."""
        self._writes: dict[tuple[Hashable, int], list[Write]] = {}

    def stand_in(self, key: str, dtype: torch.dtype, shape: Shape) -> StandIn:
        content = self._content(Keys([key]), hash(key), Origin(key, (), (dtype,)), "")
        return StandIn(torch.empty(shape, dtype=dtype, device=_META), _CPU, content)

    def living_keys(self) -> Keys:
        """Those that some stand-in still depends on."""
        return Keys().union(*(content.keys for content in self._contents))

    def needs_values(self, keys: Keys, reason: str) -> NoReturn:
        if not self.is_open:
            raise Unsupported(
                f"the loader kept a tensor from its trace, which has no values: {sorted(keys)}"
            )
        self.recording.stops.append((keys | self._here(), reason))
        raise ValuesNeeded(reason)

    def run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Takes the place of one of torch's operations."""
        operation = _operation(func)
        if operation.is_view:
            return self._view(func, args, kwargs)
        if func is aten.copy_.default and self._is_copy(args[0], args[1]):
            return self._copy(args[0], args[1])
        inputs = tensors_in((args, kwargs))
        targets = tensors_in(
            [args[at] if at < len(args) else kwargs.get(name) for at, name in operation.written]
        )
        if not all(isinstance(each, StandIn) or _is_plain(each) for each in inputs):
            self.needs_values(self.keys_of(inputs), "uses a kind of tensor that hides its memory")
        sources = [each for each in inputs if not any(each is target for target in targets)]
        if operation.name in _SHAPE_ONLY and not targets:
            if not isinstance(args[0], StandIn):
                return self._really(func, args, kwargs, inputs)
            sources = []
        is_real = not any(map(self.is_unknown, inputs)) and all(map(self._is_temporary, targets))
        # Ranks differ in how often they run the loader, so a collective must not run at all.
        if not operation.is_known and func.namespace != "profiler":
            self.needs_values(self.keys_of(inputs), f"calls {func}, which may do anything")
        keys = self.keys_of(inputs)
        for source in sources:
            self.note_read(source, keys, was_real=is_real)
        if is_real:
            return self._really(func, args, kwargs, inputs)
        if operation.changes_view:
            return self._change_view(func, args, kwargs, keys)
        described = map_tensors(self._described, (args, kwargs))
        recipe = hash((func, repr(described), *map(self._small_values, sources)))
        causes = (each.content.cause for each in inputs if isinstance(each, StandIn))
        cause = next(filter(None, causes), operation.name)
        if not targets:
            return self._compute(func, args, kwargs, self._content(keys, recipe, None, cause))
        if operation.results not in (0, len(targets)):
            self.needs_values(keys, f"calls {operation.name}")
        for target in targets:
            self._change(target, keys, recipe, cause, self._constant(func, args))
        return None if not operation.results else targets[0] if len(targets) == 1 else (*targets,)

    def number(self, tensor: torch.Tensor) -> StandIn:
        """For `item()`: a tensor in place of the number, so that what it goes into is seen."""
        if tensor.numel() != 1:
            raise RuntimeError(f"a tensor with {tensor.numel()} elements is not a number")
        keys = self.keys_of([tensor])
        self.note_read(tensor, keys, was_real=False)
        content = self._content(keys, hash(self._described(tensor)), None, "item")
        number = StandIn(torch.empty((), dtype=tensor.dtype, device=_META), _CPU, content)
        number.is_number = True
        return number

    def replace(self, place: Hashable, old: Any, new: Any, key: str | None) -> None:
        """Records that the loader, at `key`, put the tensors in `new` where `old` was."""
        tensors = tensors_in(new)
        keys = self.keys_of(tensors) | Keys([] if key is None else [key])
        recipe = hash(tuple(map(self._described, tensors)))
        targets: list[tuple[Region, torch.Tensor | None]] = [(Region(place, 0, 1, ()), None)]
        targets += [(_region(each), each.detach()) for each in tensors_in(old) if _is_plain(each)]
        self.recording.writes += [
            Write(region, keys, (region, recipe), "replaces a tensor of the model", target)
            for region, target in targets
        ]
        self.recording.kept |= keys

    def note_read(self, tensor: torch.Tensor, keys: Keys, *, was_real: bool) -> None:
        if _is_plain(tensor) and tensor.numel() and not self._is_temporary(tensor):
            self.recording.reads.append(Read(_region(tensor), keys | self._here(), was_real))

    def is_unknown(self, tensor: torch.Tensor) -> bool:
        """Whether its values would by now be others than it has."""
        return isinstance(tensor, StandIn) or bool(self._writes_to(tensor))

    def is_older(self, tensor: torch.Tensor) -> bool:
        """Whether it may have been there before the trace."""
        return not (isinstance(tensor, StandIn) or self._is_temporary(tensor))

    def keys_of(self, tensors: Sequence[torch.Tensor]) -> Keys:
        found = [each.content.keys for each in tensors if isinstance(each, StandIn)]
        found += [write.keys for each in tensors for write in self._writes_to(each)]
        return Keys().union(*found)

    def _here(self) -> Keys:
        return Keys([] if self.place.key is None else [self.place.key])

    def _content(self, keys: Keys, recipe: int, origin: Origin | None, cause: str) -> Content:
        content = Content(keys, recipe, origin, cause, self.needs_values)
        self._contents.add(content)
        return content

    def _is_temporary(self, tensor: torch.Tensor) -> bool:
        return _is_plain(tensor) and _memory(tensor) in self._temporaries

    def _writes_to(self, tensor: torch.Tensor) -> list[Write]:
        writes = self._writes.get(_memory(tensor)) if _is_plain(tensor) else None
        if not writes:
            return []
        region = _region(tensor)
        return [write for write in writes if write.region.overlaps(region)]

    def _described(self, tensor: torch.Tensor) -> Hashable:
        if isinstance(tensor, StandIn):
            return tensor.content.recipe, strided(tensor.twin), tensor.dtype
        if not _is_plain(tensor):
            return id(tensor)
        place = None if self._is_temporary(tensor) else _region(tensor)
        return place, strided(tensor), tensor.dtype

    def _small_values(self, tensor: torch.Tensor) -> str:
        """Those of a constant that the loader made, such as a factor or a list of indices."""
        if not self._is_temporary(tensor) or self.is_unknown(tensor) or tensor.is_meta:
            return ""
        return repr(tensor.tolist()) if tensor.numel() <= _MOST_VALUES_HASHED else ""

    def _really(self, func: Any, args: Any, kwargs: Any, inputs: list[torch.Tensor]) -> Any:
        result = func(*args, **kwargs)
        made = {_memory(each) for each in tensors_in(result) if _is_plain(each)}
        self._temporaries |= made - {_memory(each) for each in inputs}
        return result

    def _view(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        base = args[0]
        if not isinstance(base, StandIn):
            # This is how torch.tensor() shows. So does from_numpy(), whose memory is borrowed.
            if func is aten.lift_fresh.default and base.untyped_storage().resizable():
                self._temporaries.add(_memory(base))
            return func(*args, **kwargs)

        def wrapped(twin: torch.Tensor) -> StandIn:
            if twin.is_conj() or twin.is_neg():
                self.needs_values(base.content.keys, "negates or conjugates it")
            return StandIn(twin, base.device, base.content)

        return map_tensors(wrapped, func(base.twin, *args[1:], **kwargs))

    def _change_view(self, func: Any, args: Sequence[Any], kwargs: Any, keys: Keys) -> Any:
        tensor, name = args[0], _operation(func).name
        if not isinstance(tensor, StandIn) or name not in _RESHAPES_IN_PLACE:
            self.needs_values(keys, f"calls {name}")
        tensor.twin = func(tensor.twin.detach(), *args[1:], **kwargs)
        with torch._C._DisableTorchDispatch():
            func(*args, **kwargs)
        return tensor

    def _origin(self, tensor: torch.Tensor) -> Origin | None:
        """None unless it is a view of a key's elements, as the type that they have."""
        origin = tensor.content.origin if isinstance(tensor, StandIn) else None
        return origin if origin is not None and origin.dtypes[-1] == tensor.dtype else None

    def _is_copy(self, target: torch.Tensor, source: torch.Tensor) -> bool:
        return self._origin(source) is not None and _is_plain(target) and self.is_older(target)

    def _copy(self, target: torch.Tensor, source: StandIn) -> torch.Tensor:
        twin = source.twin if source.shape == target.shape else source.twin.expand(target.shape)
        origin = source.content.origin
        if origin is not None and target.numel():
            view, region = strided(twin), _region(target)
            signature = region, target.stride(), target.dtype, source.content.recipe, view
            reason = "copies elements that do not form a few boxes"
            # An alias, since the loader may yet change the view that it holds.
            write = Write(region, source.content.keys, signature, reason, target.detach())
            write.source = origin.cast_to(target.dtype), view
            self._record(target, write)
        return target

    def _compute(self, func: Any, args: Sequence[Any], kwargs: Any, content: Content) -> Any:
        devices = [each.device for each in tensors_in((args, kwargs))]
        device = kwargs.get("device") or next((each for each in devices if each != _CPU), _CPU)
        options = {**kwargs, "device": _META} if "device" in kwargs else dict(kwargs)
        options.pop("pin_memory", None)
        try:
            twins = func(*map_tensors(_twin, args), **map_tensors(_twin, options))
        except Exception:
            self.needs_values(content.keys, "reads its values")
        origin = self._origin(args[0])
        if origin is not None and func in (aten.clone.default, aten._to_copy.default):
            clones = ((strided(twins), strided(args[0].twin)), *origin.clones)
            content.origin, content.cause = origin._replace(clones=clones).cast_to(twins.dtype), ""
        return map_tensors(lambda twin: StandIn(twin, device, content), twins)

    def _constant(self, func: Any, args: Sequence[Any]) -> Any:
        """The number that the operation fills its target with, if that is what it does."""
        if func is aten.zero_.default:
            return 0
        if func is aten.fill_.Scalar:
            return args[1]
        if func in (aten.fill_.Tensor, aten.copy_.default) and args[1].numel() == 1:
            is_known = self._is_temporary(args[1]) and not self.is_unknown(args[1])
            return args[1].item() if is_known and not args[1].is_meta else None
        return None

    def _change(
        self, target: torch.Tensor, keys: Keys, recipe: int, cause: str, constant: Any
    ) -> None:
        if isinstance(target, StandIn):
            content = target.content
            content.keys |= keys
            content.recipe, content.origin, content.cause = recipe, None, cause
        elif target.numel():
            write = Write(_region(target), keys | self._here(), recipe, f"calls {cause}")
            if self._is_temporary(target):
                write.reason = "passes it through a tensor of its own"
                self._written_temporaries.append(target.detach())
            else:
                write.target, write.constant = target.detach(), constant
            self._record(target, write)

    def _record(self, target: torch.Tensor, write: Write) -> None:
        self._writes.setdefault(_memory(target), []).append(write)
        self.recording.writes.append(write)
