import os
import sys
from pathlib import Path

import pytest

_FOLDERS = [str(Path(__file__).parent / "platform"), str(Path(__file__).parent)]

# Before vLLM loads, and for every process that it starts.
sys.path += _FOLDERS
os.environ.update(
    PYTHONPATH=os.pathsep.join([*filter(None, [os.environ.get("PYTHONPATH")]), *_FOLDERS]),
    SHARDWIRE_TOKEN="test-token",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
)

import shardwire as sw  # noqa: E402


@pytest.fixture
def registry():
    with sw.Registry() as registry:
        yield registry
