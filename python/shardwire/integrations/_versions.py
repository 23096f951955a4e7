"""Adapters lean on their packages' internals, and so fit only the releases that they have met."""

import importlib.metadata
import re

import shardwire as sw


def require_version(distribution: str, *releases: str) -> None:
    """Each of `releases` is the start of a version: "0.36" stands for 0.36.0, 0.36.1 and so on."""
    try:
        installed = importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        installed = "none"
    if not any(re.match(rf"{re.escape(release)}(?!\d)", installed) for release in releases):
        raise sw.Unsupported(
            f"shardwire {sw.__version__} fits {distribution} {' or '.join(releases)}, "
            f"but {installed} is installed"
        )
