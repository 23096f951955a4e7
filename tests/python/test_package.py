"""What `pip install` gives."""

import json
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
from nanobind.stubgen import StubGen

import shardwire as sw
from processes import run_script
from shardwire import _native

PACKAGE = Path(sw.__file__).parent


def test_the_package_has_the_command(registry, volume):
    volume.put("greeting", b"hello")
    listing = subprocess.check_output(
        [sys.executable, "-m", "shardwire", "ls", "--registry", registry.address, "--json"],
        text=True,
    )
    assert json.loads(listing)["key"] == "greeting"


def test_the_stubs_are_those_of_the_native_module():
    generator = StubGen(_native, include_docstrings=True)
    generator.put(_native)
    remedy = "run: python -m nanobind.stubgen -m shardwire._native -O python/shardwire"
    assert (PACKAGE / "_native.pyi").read_text() == generator.get(), remedy
    assert (PACKAGE / "py.typed").exists()


def test_the_native_module_links_no_framework_or_driver():
    libraries = subprocess.check_output(["ldd", _native.__file__], text=True)
    assert "libc.so" in libraries
    assert not re.search("lib(torch|c10|ibverbs|uc[mpst]|cuda)", libraries)


def test_importing_loads_no_framework():
    script = "import sys, shardwire; print(sorted({'torch', 'numpy'} & set(sys.modules)))"
    assert run_script(script) == "[]\n"


@pytest.mark.parametrize(
    ("hidden", "kind"), [(["torch"], "ndarray"), (["torch", "numpy"], "nb_ndarray")]
)
def test_it_works_without(hidden, kind):
    output = run_script(f"""
        import sys
        sys.modules.update(dict.fromkeys({hidden}))
        import shardwire as sw

        with sw.Registry() as registry:
            volume, client = sw.Volume(registry.address), sw.Client(registry.address)
            source = volume.empty((3,), "int32")
            memoryview(source)[1] = 7
            volume.put("w", source)
            print(type(client.get("w")).__name__, memoryview(client.get("w"))[1])
            try:
                client.get("w", framework="torch")
            except sw.Unsupported as error:
                print(error)
    """)
    assert output == f"{kind} 7\ntorch is not installed\n"


@pytest.mark.parametrize(
    ("kind", "builtin"),
    [
        (sw.KeyNotFound, KeyError),
        (sw.Incomplete, KeyError),
        (sw.InvalidArgument, ValueError),
        (sw.Timeout, TimeoutError),
        (sw.PeerLost, ConnectionError),
        (sw.VersionRevoked, Exception),
        (sw.AuthFailed, Exception),
        (sw.Unsupported, Exception),
        (sw.LimitExceeded, Exception),
        (sw.Cancelled, Exception),
    ],
)
def test_errors_are_builtin_errors_too_and_cross_processes(kind, builtin):
    error = pickle.loads(pickle.dumps(kind("what failed", partial=True)))
    assert isinstance(error, builtin)
    assert isinstance(error, sw.Error)
    assert (type(error), str(error), error.partial) == (kind, "what failed", True)
