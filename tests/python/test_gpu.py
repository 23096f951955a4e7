"""GPU tensors. The cases in gpu/ get processes of their own, since a driver cannot be unloaded."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from processes import PATIENCE, run_script
from shardwire._tensors.cuda import HOST, device_index, native_streams

CASES = Path(__file__).parent / "gpu"
BUILD = Path(os.environ.get("SHARDWIRE_TEST_BUILD", CASES.parents[2] / "build/release"))
DOUBLE = BUILD / "tests/gpu/double"

needs_double = pytest.mark.skipif(
    not (DOUBLE / "libcuda.so.1").exists(),
    reason="the driver's double is built by `./dev test python`, where there is a CUDA toolkit",
)


def run_cases(name, *arguments, **environment):
    command = [sys.executable, "-X", "faulthandler", CASES / name, *arguments]
    done = subprocess.run(
        command, env={**os.environ, **environment}, capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.returncode == 0, done.stderr
    assert "CUDA violation" not in done.stderr


@needs_double
def test_any_dlpack_producer_on_the_double():
    run_cases("dlpack_cases.py", LD_LIBRARY_PATH=str(DOUBLE))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="real torch tensors need a GPU")
@pytest.mark.parametrize("expandable", [False, True])
def test_torch_on_a_gpu(expandable):
    run_cases("torch_cases.py", PYTORCH_CUDA_ALLOC_CONF=f"expandable_segments:{expandable}")


@needs_double
def test_a_torch_tensor_on_the_double_waits_for_the_current_stream():
    run_script(
        f"""
        import sys, types, torch, shardwire as sw
        sys.path.insert(0, "{CASES}")
        from arrays import Array, Stream, enter_context
        enter_context()
        memory, side, other = Array.of([[0, 0]]), Stream(), Stream()

        class OnDouble(torch.Tensor):
            is_cuda = True
            data_ptr = lambda self: memory.address

        torch.cuda.is_initialized = lambda: True
        torch.cuda.device_count = lambda: 1
        torch.cuda.current_stream = lambda gpu: types.SimpleNamespace(cuda_stream=side.ptr)
        with sw.Registry() as registry, sw.Volume(registry.address) as volume:
            side.fill_slowly(memory, 1)
            other.fill_slowly(memory, 2)  # The double runs this only if somebody waits for it.
            volume.put("w", torch.zeros(2, dtype=torch.int32).as_subclass(OnDouble))
            assert sw.Client(registry.address).get("w").tolist() == [0x01010101] * 2
        """,
        LD_LIBRARY_PATH=str(DOUBLE),
    )


def test_torchs_streams_and_device_are_the_defaults_once_it_has_started_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda i: SimpleNamespace(cuda_stream=64 * i))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    assert (native_streams(None), device_index("cuda")) == ([], 0)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    assert (native_streams(None), device_index(torch.device("cuda"))) == ([(0, 0), (1, 64)], 1)
    named = [
        SimpleNamespace(cuda_stream=128, device_index=1),
        SimpleNamespace(__cuda_stream__=lambda: (0, 192)),
    ]
    assert native_streams(named) == [(1, 128), (HOST, 192)]
    assert device_index(torch.device("cpu")) == HOST


def test_without_a_gpu_a_cuda_tensor_is_refused_untouched():
    output = run_script(
        """
        import shardwire as sw

        class Untouchable:
            __dlpack_device__ = lambda self: (2, 0)
            __dlpack__ = None

        with sw.Registry() as registry, sw.Volume(registry.address) as volume:
            try:
                volume.put("w", Untouchable())
            except sw.Unsupported as error:
                print(error)
        """,
        CUDA_VISIBLE_DEVICES="",
    )
    assert output.startswith("cannot publish 'w': a CUDA tensor cannot be used here")
    assert "NVIDIA driver" in output or "without GPU support" in output
