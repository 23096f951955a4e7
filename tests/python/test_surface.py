"""The public names of Python, C and the command may grow, but none may go or change.

`surface/` has a line for each promise. Running this file records the new ones, and removes none.
"""

import dataclasses
import inspect
import pickle
import re
import subprocess
import typing
from pathlib import Path

import numpy as np
import pytest

import shardwire as sw
from shardwire import _arguments, _errors
from shardwire._tensors import dtypes

RECORDS = Path(__file__).parent / "surface"
HEADERS = Path(__file__).parents[2] / "include/shardwire"
CONSTRUCTED = (sw.Registry, sw.Volume, sw.Client, sw.Endpoint, sw.Error)
PROTOCOLS = ("__enter__", "__exit__", "__await__")


def header(name):
    """Its text with no comments, on one line."""
    text = re.sub(r"/\*.*?\*/|//[^\n]*", "", (HEADERS / name).read_text(), flags=re.DOTALL)
    return " ".join(text.split())


def numbered(text):
    return {name: int(number) for name, number in re.findall(r"(\w+) = (\d+)", text)}


def cpp_enum(file, name):
    return numbered(re.search(rf"enum class {name} .*?}}", header(file))[0])


def signature_lines(name, function):
    """Optional keywords have lines of their own, so that a new one changes no other."""
    bare = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    optional = [p for p in bare if p.kind == p.KEYWORD_ONLY and p.default is not p.empty]
    yield f"{name}{inspect.Signature([p for p in bare if p not in optional])}"
    yield from (f"{name}(..., {parameter})" for parameter in optional)


def class_lines(name, kind):
    yield from (f"{name} is {base.__name__}" for base in kind.__mro__[1:-1] if is_public(base))
    if kind in CONSTRUCTED or kind is sw.Part:
        yield from signature_lines(name, kind.__init__)
    elif dataclasses.is_dataclass(kind):
        in_order = enumerate(kind.__match_args__)
        yield from (f"{name}.{field} is argument {index}" for index, field in in_order)
    yield from (f"{name}.{field}" for field in typing.get_type_hints(kind) if field[0] != "_")
    for base in (base for base in kind.__mro__ if base.__module__.startswith("shardwire")):
        for member, value in vars(base).items():
            if member in PROTOCOLS or (member[0] != "_" and not inspect.isfunction(value)):
                yield f"{name}.{member}"
            elif member[0] != "_":
                yield from signature_lines(f"{name}.{member}", value)


def is_public(kind):
    return kind.__module__ in ("shardwire", "builtins")


def python_surface():
    for prefix, module in (("", sw), ("layouts.", sw.layouts), ("modules.", sw.modules)):
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.isclass(value):
                yield from class_lines(prefix + name, value)
            elif inspect.isfunction(value):
                yield from signature_lines(prefix + name, value)
            else:
                yield prefix + name


def c_surface():
    text = " ".join(header(path) for path in HEADERS.glob("c/*.h"))
    for result, name, parameters in re.findall(r"SHARDWIRE_API (.*?) (\w+)\((.*?)\);", text):
        yield f"{name}({parameters.strip()}) -> {result}"
    yield from (f"{name} = {number}" for name, number in numbered(text).items())
    for name, body in re.findall(r"typedef struct (\w+) {(.*?);\s*}", text):
        for index, field in enumerate(body.split(";")):
            if "reserved" not in field:
                yield f"{name} has field {index:02}: {field.strip()}"


def help_of(*command):
    return subprocess.check_output(["shardwire", *command, "--help"], text=True)


def command_surface():
    # Newer releases of CLI11 have headings in capitals, and a column for long flags.
    listed = re.split("(?i)subcommands:", help_of())[1]
    for command in re.findall(r"^  (\w+)  ", listed, re.MULTILINE):
        for flags in re.findall(r"^ {2,10}(-(?:, +|\S)+)", help_of(command), re.MULTILINE):
            yield from (f"{command} {flag.strip()}" for flag in flags.split(","))


SURFACES = {"python.txt": python_surface, "c.txt": c_surface, "command.txt": command_surface}


def recorded(file):
    return set((RECORDS / file).read_text().splitlines())


@pytest.mark.parametrize("file", SURFACES)
def test_nothing_has_gone_or_changed(file):
    assert sorted(recorded(file) - set(SURFACES[file]())) == []


@pytest.mark.parametrize("file", SURFACES)
def test_all_that_is_public_is_recorded(file):
    remedy = "to promise these for ever, run: python tests/python/test_surface.py"
    assert sorted(set(SURFACES[file]()) - recorded(file)) == [], remedy


@pytest.mark.parametrize("module", [sw, sw.layouts, sw.modules])
def test_only_what_is_listed_looks_public(module):
    assert sorted(name for name in vars(module) if name[0] != "_") == sorted(module.__all__)


def test_results_name_no_private_module_or_field(volume, client):
    volume.put("w", np.ones(3))
    report = client.fetch(["w"]).report
    for result in (report, client.survey(), client.metrics(), sw.Slice([0], [1])):
        assert b"shardwire._" not in pickle.dumps(result)
        assert pickle.loads(pickle.dumps(result)) == result
    assert not any(name.startswith("_") for name in dataclasses.asdict(report))
    assert client.info("w").readable


def test_error_codes_agree_in_all_three_languages():
    codes = cpp_enum("error.hpp", "ErrorCode")
    statuses = numbered(re.search(r"enum shardwire_status {.*?}", header("c/base.h"))[0])
    assert statuses == {"SHARDWIRE_OK": 0} | {
        "SHARDWIRE" + re.sub("([A-Z])", r"_\1", name).upper(): code for name, code in codes.items()
    }
    for name in codes:
        kind = sw.Error if name == "System" else getattr(sw, name)
        assert type(_errors.from_engine(name, "", False)) is kind
    assert {kind.__name__ for kind in sw.Error.__subclasses__()} == codes.keys() - {"System"}


def test_dtypes_and_methods_agree_with_cpp():
    """C names both by strings, which tests/capi compares with C++."""
    names = cpp_enum("dtype.hpp", "DType")
    spelt = [re.sub(r"(?<=Float\d)E|X", r"_\g<0>", name).lower() for name in names]
    assert sorted(map(dtypes.dtype_name, spelt)) == sorted(dtypes.DLPACK_TYPES)
    methods = tuple(name.lower() for name in cpp_enum("options.hpp", "Method"))
    assert typing.get_args(_arguments.Method) == methods


if __name__ == "__main__":
    for file, surface in SURFACES.items():
        (RECORDS / file).write_text("\n".join(sorted(recorded(file) | set(surface()))) + "\n")
