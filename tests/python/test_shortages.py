"""A process that is out of descriptors or threads is told so, and works once it has them again."""

import os

import pytest
import torch

from processes import run_script

WITH_EVER_MORE_DESCRIPTORS = """
import itertools, logging, os, resource, sys
import shardwire as sw

sys.modules["torch"] = sys.modules["numpy"] = None
logging.disable()
address, transports = os.environ["ADDRESS"], [os.environ["TRANSPORT"]]
hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
for limit in itertools.count(3):
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard_limit))
    try:
        with sw.Registry(), sw.Volume(address, transports=transports):
            with sw.Client(address, transports=transports) as client:
                print(set(memoryview(client.get("w")).tolist()))
                break
    except (sw.LimitExceeded, sw.PeerLost) as error:
        print(error)
"""


@pytest.mark.parametrize("transport", ["local", "tcp"])
def test_a_lack_of_descriptors_is_named_at_every_step(registry, volume, tmp_path, transport):
    volume.put("w", torch.full((1 << 20,), 7, dtype=torch.uint8))
    token_file = tmp_path / "shardwire" / "token"
    token_file.parent.mkdir()
    token_file.touch(0o600)
    token_file.write_text(os.environ["SHARDWIRE_TOKEN"])
    *errors, values = run_script(
        WITH_EVER_MORE_DESCRIPTORS,
        ADDRESS=registry.address,
        TRANSPORT=transport,
        SHARDWIRE_TOKEN="",
        XDG_CONFIG_HOME=str(tmp_path),
    ).splitlines()
    assert values == "{7}"
    assert any(error.startswith("cannot read the token file") for error in errors)
    for error in errors:
        assert error.rstrip(")").endswith("too many open files; raise `ulimit -n`")
        assert "another host" not in error


def test_a_lack_of_threads_is_named():
    output = run_script("""
        import ctypes
        import shardwire as sw

        def set_default_stack(size):
            libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(128)
            libc.pthread_attr_init(attributes)
            libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(size))
            assert libc.pthread_setattr_default_np(attributes) == 0

        set_default_stack(1 << 60)  # Unlike `ulimit -u`, this stops root too.
        try:
            sw.Registry()
        except sw.LimitExceeded as error:
            print(error)
        set_default_stack(8 << 20)
        print(sw.Client(sw.Registry().address).keys())
    """)
    error, keys = output.splitlines()
    assert error.startswith("cannot start a thread")
    assert keys == "[]"
