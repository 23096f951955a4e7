"""What the adapters of inference engines share, above all the checks for a partly loaded model."""

import bisect
import collections
import contextlib
import dataclasses
import fnmatch
import re
import time
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch

import shardwire as sw

MIXED = "the last weight update failed part of the way; nothing is generated until one succeeds"

_Fields = TypeVar("_Fields")
_NAMES_LISTED = 8
_WRAPPERS = re.compile(
    r"^(module\.)+|\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)


def checkpoint_name(key: str) -> str:
    """Without what a trainer's wrappers add."""
    return _WRAPPERS.sub("", key)


def summary_of(report: sw.Report, began: float) -> dict[str, Any]:
    """In types that an engine can send between its processes. `began` is a `perf_counter`."""
    return {
        "version": report.version,
        "seconds": time.perf_counter() - began,
        "wait_seconds": report.wait_seconds,
        "transfer_seconds": report.transfer_seconds,
        "bytes": report.useful_bytes,
        "wire_bytes": report.wire_bytes,
        "direct_share": (report.useful_bytes - report.staged_bytes) / max(report.useful_bytes, 1),
        "staging_bytes": report.staging_bytes,
        "transport": report.transport,
        "method": report.method,
    }


def parse(kind: type[_Fields], given: Mapping[str, Any], what: str) -> _Fields:
    fields = dataclasses.fields(kind)  # type: ignore[arg-type]
    names = [field.name for field in fields]
    if not isinstance(given, Mapping):
        raise sw.InvalidArgument(f"{what} must be a dict, not {type(given).__name__}")
    if unknown := [name for name in given if name not in names]:
        raise sw.InvalidArgument(f"{what} has no {unknown[0]!r}; it takes {', '.join(names)}")
    for field in fields:
        if field.default is dataclasses.MISSING and field.name not in given:
            raise sw.InvalidArgument(f"{what} needs {field.name!r}")
    return kind(**given)


def _listed(names: Sequence[str]) -> str:
    others = f" and {len(names) - _NAMES_LISTED} more" if len(names) > _NAMES_LISTED else ""
    return ", ".join(f"'{name}'" for name in names[:_NAMES_LISTED]) + others


class Ranks:
    """The ranks of an engine, which succeed or fail in an update together.

    They all make one, from their numbers in torch.distributed. It has process groups of its own,
    since a pull that times out leaves a collective pending.
    """

    def __init__(self, ranks: Sequence[int]) -> None:
        self.group, self.stage_group, self._checks = (
            torch.distributed.new_group(list(ranks), backend="gloo", use_local_synchronization=True)
            if len(ranks) > 1
            else None
            for _ in range(3)
        )
        """`group` is for `pull`, and `stage_group` for a stage, which runs beside other calls."""
        self._all_know_of_failure = False

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If the body raises on any rank, all raise: at their next `gather`, or at its end."""
        self._all_know_of_failure = False
        try:
            yield
        except Exception as error:
            if not self._all_know_of_failure:
                self._exchange(f"{type(error).__name__}: {error}", None)
            raise
        self.gather(None)

    def _exchange(self, failure: str | None, value: Any) -> list[Any]:
        messages: list[Any] = [(failure, value)]
        if self._checks is not None:
            messages *= self._checks.size()
            torch.distributed.all_gather_object(messages, (failure, value), group=self._checks)
        return messages

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value. Call it within `together`."""
        messages = self._exchange(None, value)
        for rank, (failure, _) in enumerate(messages):
            if failure is not None:
                self._all_know_of_failure = True
                raise sw.PeerLost(f"rank {rank} of the engine failed with {failure}")
        return [value for _, value in messages]

    def check_complete(
        self, unread: Iterable[str], unwritten: Iterable[str], ignore: Sequence[str] = ()
    ) -> None:
        """Raises for keys that no rank reads, and for parameters that any rank leaves out.

        `ignore` has shell patterns, for names of either kind. Call it within `together`.
        """

        def heeded(names: Iterable[str]) -> set[str]:
            return {n for n in names if not any(fnmatch.fnmatchcase(n, each) for each in ignore)}

        by_rank = self.gather((heeded(unread), heeded(unwritten)))
        keys = sorted(set.intersection(*(keys for keys, _ in by_rank)))
        parameters = sorted(set.union(*(parameters for _, parameters in by_rank)))
        faults = [f"no rank of the engine reads {_listed(keys)}"] if keys else []
        faults += [f"no published key fills {_listed(parameters)}"] if parameters else []
        if faults:
            self._all_know_of_failure = True
            raise sw.InvalidArgument(
                f"{', and '.join(faults)}; publish the model that the engine's config describes, "
                "or list what does not matter in `ignore`"
            )


def unwritten_parameters(
    parameters: Mapping[str, torch.Tensor],
    views: Iterable[torch.Tensor],
    *,
    padded: Container[str] = (),
) -> list[str]:
    """The parameters that the views, which are the same or apart, do not fill.

    One that is `padded` need only be written, and equally in each expert if it stacks those.
    """
    sizes = sorted({(view.data_ptr(), view.nbytes) for view in views})
    unwritten = []
    for name, parameter in parameters.items():
        if parameter.numel() == 0:
            continue
        start = parameter.data_ptr()
        last = sum((n - 1) * s for n, s in zip(parameter.shape, parameter.stride(), strict=True))
        end = start + (last + 1) * parameter.element_size()
        inside = sizes[bisect.bisect_left(sizes, (start,)) : bisect.bisect_left(sizes, (end,))]
        if name not in padded:
            is_filled = sum(size for _, size in inside) >= parameter.nbytes
        else:
            is_filled = bool(inside) and _experts_are_alike(parameter, inside)
        if not is_filled:
            unwritten.append(name)
    return unwritten


def _experts_are_alike(parameter: torch.Tensor, sizes: list[tuple[int, int]]) -> bool:
    if parameter.dim() < 3:
        return True
    written: collections.Counter[int] = collections.Counter()
    step = parameter.stride(0) * parameter.element_size()
    for address, size in sizes:
        written[(address - parameter.data_ptr()) // step] += size
    # Views that span all experts start in the first.
    if list(written) == [0] and written[0] > step:
        return True
    return len(written) == len(parameter) and len(set(written.values())) == 1
