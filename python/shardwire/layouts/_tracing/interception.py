"""Runs a loader so that all that it does to tensors, on any thread, goes to a Recorder."""

import contextlib
import functools
import gc
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from shardwire._arguments import Shape
from shardwire._errors import InvalidArgument, Unsupported
from shardwire.layouts._tracing.attributes import Attributes
from shardwire.layouts._tracing.recorder import Recorder
from shardwire.layouts._tracing.recording import Recording
from shardwire.layouts._tracing.stand_ins import StandIn, tensors_in

Loader = Callable[[Iterable[tuple[str, Any]]], object]

_Tensor: Any = torch.Tensor
_EXPORTS = {_Tensor.numpy, _Tensor.__array__, _Tensor.__dlpack__}
_READS = {_Tensor.tolist, _Tensor.__reduce_ex__, _Tensor.__deepcopy__}
_PRINTS = {_Tensor.__repr__, _Tensor.__format__}
_SET_DATA = _Tensor.data.__set__
_CONSTRUCTORS = {torch.tensor, torch.as_tensor, torch.asarray, _Tensor.new_tensor}
_UNDISPATCHED = {*_EXPORTS, *_READS, *_PRINTS, *_CONSTRUCTORS}
_UNDISPATCHED |= {_SET_DATA, _Tensor.item, _Tensor.data_ptr}
_MODULE_SETTERS = ("__setattr__", "__delattr__", "register_parameter", "register_buffer")
_THREAD_PATIENCE = 5.0

_one_at_a_time = threading.RLock()  # A run patches classes that the whole process shares.


@functools.cache
def _is_composite(func: Any) -> bool:
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return func.namespace == "aten" and torch._C._dispatch_has_kernel_for_dispatch_key(
        func.name(), key
    )


class _Operations(TorchDispatchMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.recorder = recorder

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Which would import it.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.recorder.is_open:
            return func(*args, **(kwargs or {}))
        if _is_composite(func):  # In inference mode, reshape() and the like arrive in one piece.
            with self.pushed():
                key = torch._C.DispatchKey.CompositeImplicitAutograd
                return func._op_dk(key, *args, **(kwargs or {}))
        with torch._C.DisableTorchFunction():
            return self.recorder.run(func, args, kwargs or {})

    @contextlib.contextmanager
    def pushed(self) -> Iterator[None]:
        """Unlike `with self`, leaves alone the flags that torch keeps for the whole process."""
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            yield
        finally:
            torch._C._pop_torch_dispatch_stack(None)


class _Methods(TorchFunctionMode):
    """Catches the methods that get at a tensor's memory without any operation."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _UNDISPATCHED or not self.recorder.is_open:
            return func(*args, **(kwargs or {}))
        with torch._C.DisableTorchFunction():
            if func not in _CONSTRUCTORS:
                return self._call(func, args[0], args[1:], kwargs or {})
            lists = [
                each for each in (*args, *(kwargs or {}).values()) if not torch.is_tensor(each)
            ]
            for element in tensors_in(lists):
                self._call(_Tensor.tolist, element, (), {})
            return func(*args, **(kwargs or {}))

    def _call(self, func: Any, tensor: torch.Tensor, args: Any, kwargs: Any) -> Any:
        recorder = self.recorder
        if func == _SET_DATA:
            return self._set_data(tensor, args[0])
        if recorder.is_unknown(tensor):
            if func in _PRINTS:
                return "<not loaded yet>"
            if func is not _Tensor.item:
                recorder.needs_values(recorder.keys_of([tensor]), "reads its values")
            with torch._C._DisableTorchDispatch():
                return recorder.number(tensor)
        if func in _READS:
            recorder.note_read(tensor, frozenset(), was_real=True)
        if func in _EXPORTS and recorder.is_older(tensor):
            tensor = tensor.clone()  # Writes to the array must not reach the model.
        return func(tensor, *args, **kwargs)

    def _set_data(self, tensor: torch.Tensor, data: torch.Tensor) -> None:
        recorder = self.recorder
        if isinstance(tensor, StandIn) or not recorder.is_older(tensor):
            recorder.needs_values(recorder.keys_of([tensor, data]), "sets a tensor's data")
        with torch._C._DisableTorchDispatch():
            if isinstance(data, StandIn) or not _is_same_view(tensor, data):
                recorder.replace(("data", id(tensor)), tensor, data, recorder.place.key)
                if (data.shape, data.dtype) != (tensor.shape, tensor.dtype):
                    recorder.needs_values(recorder.keys_of([data]), "reshapes its destination")


def _is_same_view(left: torch.Tensor, right: torch.Tensor) -> bool:
    return (left.dtype, left.device) == (right.dtype, right.device) and left.is_set_to(right)


@contextlib.contextmanager
def _patched(kind: type, name: str, around: Callable[..., Any]) -> Iterator[None]:
    original = getattr(kind, name)
    setattr(kind, name, lambda *args, **kwargs: around(original, *args, **kwargs))
    try:
        yield
    finally:
        setattr(kind, name, original)


class _Run:
    """Torch's modes belong to one thread, so a run also follows the work that a loader hands on."""

    def __init__(self) -> None:
        self.recorder = Recorder()
        self.attributes = Attributes()
        self.set_at: dict[tuple[int, str], str | None] = {}
        self.tasks: list[futures.Future[Any]] = []
        self.threads: list[threading.Thread] = []
        self._local = threading.local()

    def is_traced(self) -> bool:
        return self.recorder.is_open and getattr(self._local, "is_traced", False)

    def traced(self, function: Callable[..., Any]) -> Callable[..., Any]:
        key = self.recorder.place.key

        def call(*args: Any, **kwargs: Any) -> Any:
            self._local.is_traced, self.recorder.place.key = True, key
            try:
                with _Methods(self.recorder), _Operations(self.recorder).pushed():
                    return function(*args, **kwargs)
            finally:
                self._local.is_traced = False

        return call

    def submit(self, original: Any, pool: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_traced():
            return original(pool, function, *args, **kwargs)
        self._local.is_traced = False  # The pool's threads may outlive the run.
        try:
            task = original(pool, self.traced(function), *args, **kwargs)
        finally:
            self._local.is_traced = True
        self.tasks.append(task)
        return task

    def start(self, original: Any, thread: Any) -> None:
        if self.is_traced():
            thread.run = self.traced(thread.run)
            self.threads.append(thread)
        original(thread)

    def set(self, original: Any, module: Any, name: str, *args: Any, **kwargs: Any) -> None:
        if self.is_traced():
            self.attributes.save(module)
            self.set_at[id(module), name] = self.recorder.place.key
        original(module, name, *args, **kwargs)

    @contextlib.contextmanager
    def patches(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(_patched(futures.ThreadPoolExecutor, "submit", self.submit))
            stack.enter_context(_patched(threading.Thread, "start", self.start))
            for name in _MODULE_SETTERS:
                stack.enter_context(_patched(torch.nn.Module, name, self.set))
            yield

    def wait_for_threads(self) -> bool:
        """Returns whether any was still at work. Once the run closes, its writes would land."""
        tasks = [task for task in self.tasks if not task.done()]
        threads = [thread for thread in self.threads if thread.is_alive() and not thread.daemon]
        deadline = time.monotonic() + _THREAD_PATIENCE
        futures.wait(tasks, _THREAD_PATIENCE)
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
        self.tasks, self.threads = [], []
        return bool(tasks or threads)

    def close(self) -> None:
        self.recorder.is_open = False
        for owner, name, old, new in self.attributes.restore():
            place = id(owner), name
            self.recorder.replace(place, old, new, self.set_at.get(place))


def record(
    load_weights: Loader, types: Mapping[str, tuple[torch.dtype, Shape]], keys: Sequence[str]
) -> Recording:
    """Runs the loader once, on stand-ins for `keys`."""
    run = _Run()
    recorder, recording = run.recorder, run.recorder.recording

    def weights() -> Iterator[tuple[str, StandIn]]:
        for key in keys:
            recorder.place.key = key
            recording.taken += 1
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                tensor = recorder.stand_in(key, *types[key])
            yield key, tensor
            del tensor
        recorder.place.key = None

    # Setters are watched anyway, but a method may also edit its model's tables directly.
    owner = getattr(load_weights, "__self__", None)
    for each in owner.modules() if isinstance(owner, torch.nn.Module) else [owner]:
        run.attributes.save(each)
    with _one_at_a_time, run.patches(), torch.no_grad():
        try:
            run.traced(load_weights)(weights())
        except Exception as error:
            if not recording.stops:
                at = "" if recorder.place.key is None else f" at '{recorder.place.key}'"
                raise InvalidArgument(f"the loader failed{at}: {error!r}") from error
        finally:
            left_work = run.wait_for_threads()
            run.close()
    if not recording.stops:
        if left_work:
            raise Unsupported("the loader returns before its threads have finished")
        if recorder.living_keys() - recording.kept:
            gc.collect()
            recording.kept |= recorder.living_keys()
    return recording
