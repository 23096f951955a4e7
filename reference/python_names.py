"""A Griffe extension that tidies signatures, and fails on a public name with no docstring."""

from collections.abc import Iterator
from typing import Any

import griffe


def _public(parent: Any) -> Iterator[Any]:
    """The modules, classes and functions below `parent` that the reference shows."""
    for name, member in parent.all_members.items():
        is_submodule = not member.is_alias and member.is_module
        is_listed = parent.is_class or is_submodule or name in (parent.exports or ())
        if is_listed and (name[0] != "_" or name == "__init__"):
            yield member
            if is_submodule or member.is_class:
                yield from _public(member)


class PublicNames(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        undocumented = []
        for member in list(_public(pkg)):
            for parameter in member.parameters if member.is_function else ():
                if str(parameter.default).startswith("_native."):
                    parameter.default = pkg[str(parameter.default)].value
            # A constructor with positional-only parameters is not for users.
            if member.name == "__init__" and member.parameters[0].kind.name == "positional_only":
                pkg.modules_collection.del_member(member.canonical_path)
            is_field = member.is_attribute and "property" not in member.labels
            if not (member.has_docstring or is_field or member.name == "__init__"):
                undocumented.append(member.path)
        if undocumented:
            raise SystemExit(f"These public names have no docstring: {', '.join(undocumented)}")
