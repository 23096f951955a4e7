"""An engine fetches a version while it generates, and pauses only to commit it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import shardwire as sw
from shardwire.integrations._engine import Ranks

Memory = Literal["device", "host", "pinned"]

NEEDS_UPDATE = (
    "an engine can stage only keys, types and settings that an ordinary update has planned for, "
    "and only if its parameters have kept their memory since; make an ordinary update first"
)


def check_action(action: object, known: Sequence[str], memory: object) -> None:
    if action not in known:
        raise sw.InvalidArgument(f"action must be one of {', '.join(known)}, not {action!r}")
    if memory is not None and action != "stage":
        raise sw.InvalidArgument("memory is only for the action 'stage'")


def all_staged(statuses: Sequence[Mapping[str, Any]]) -> bool:
    """Of each rank's `Stage.status`. Raises if waiting longer would not help."""
    if errors := dict.fromkeys(each["error"] for each in statuses if each["state"] == "failed"):
        raise sw.Error(" | ".join(errors))
    if any(each["state"] == "none" for each in statuses):
        raise sw.InvalidArgument("no version is being staged")
    return all(each["state"] == "staged" for each in statuses)


class Stage:
    """One rank's part. Only `commit` waits for other ranks, which may be in a forward pass."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._started: tuple[sw.Subscription, sw.Handle[sw.Report]] | None = None
        self._may_be_running = False

    def check_may_plan(self) -> None:
        """Planning runs the model's loader, which must not happen beside a forward pass."""
        if self._may_be_running:
            raise sw.InvalidArgument(NEEDS_UPDATE)

    def start(
        self,
        subscription: sw.Subscription,
        *,
        version: int | None,
        timeout: float | None,
        verify: bool,
        memory: Memory | None,
    ) -> None:
        self.cancel()
        self._may_be_running = True
        handle = subscription.stage_async(
            version=version,
            group=self._ranks.stage_group,
            verify=verify,
            timeout=timeout,
            # An engine has given its GPU's spare memory to its KV cache.
            memory="pinned" if memory is None else memory,
        )
        self._started = subscription, handle

    def cancel(self) -> None:
        """Call it before each pull, too."""
        if self._started is not None:
            self._started[1].cancel()
        self._started, self._may_be_running = None, False

    def status(self) -> dict[str, Any]:
        if self._started is None:
            return {"state": "none"}
        _, handle = self._started
        if not handle.done():
            return {"state": "running"}
        try:
            return {"state": "staged", "version": handle.wait().version}
        except Exception as error:
            return {"state": "failed", "error": f"{type(error).__name__}: {error}"}

    def wait(self, version: int | None, timeout: float | None) -> sw.Report:
        """Returns once all ranks have staged `version`, if given. Call it within `together`."""
        if self._started is None:
            raise sw.InvalidArgument("no version is staged; send the action 'stage' first")
        report = self._started[1].wait(timeout)
        if version not in (None, report.version):
            raise sw.InvalidArgument(f"version {report.version} is staged, not {version!r}")
        self._ranks.gather(None)  # One rank may have run out of time as the others finished.
        return dataclasses.replace(report, staged_bytes=report.useful_bytes)

    def commit(self) -> None:
        """Call it after `wait`. Whether it succeeds or not, nothing is staged afterwards."""
        assert self._started is not None
        (subscription, _), self._started = self._started, None
        subscription.commit()
