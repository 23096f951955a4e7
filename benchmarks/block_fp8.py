"""Times a publish in block FP8 against the same arithmetic in PyTorch, both on the CPU."""

import functools
import statistics
import time
from collections.abc import Callable

import torch

import shardwire as sw

SHAPE = (4096, 4096)
TENSORS = 8
BLOCK = 128
ROUNDS = 9


def quantize_band(weight: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> None:
    blocks = weight.view(-1, BLOCK, SHAPE[1] // BLOCK, BLOCK)
    scale = blocks.abs().amax((1, 3), keepdim=True).float().clamp_(min=1e-4).div_(448)
    codes.view(blocks.shape).copy_(blocks / scale)
    scales.copy_(scale.view(scales.shape))


def in_pytorch(state: dict[str, torch.Tensor], outs: dict[str, torch.Tensor], rows: int) -> None:
    """Few `rows` at a time keep the temporary tensors in the cache, and off fresh pages."""
    for key, weight in state.items():
        scales = outs[f"{key}_scale_inv"].split(rows // BLOCK)
        for band in zip(weight.split(rows), outs[key].split(rows), scales, strict=True):
            quantize_band(*band)


def publish_next(share: sw.Share) -> None:
    share.publish((share.version or 0) + 1)


def time_in_turns(cases: dict[str, Callable[[], None]]) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(ROUNDS + 1):
        for name, case in cases.items():
            time.sleep(0.05)  # PyTorch's threads spin for a while after their work.
            start = time.perf_counter()
            case()
            times[name].append(time.perf_counter() - start)
    return {name: each[1:] for name, each in times.items()}


def measure(volume: sw.Volume, client: sw.Client, dtype: torch.dtype) -> None:
    state = {f"w{n}": (0.02 * torch.randn(SHAPE)).to(dtype) for n in range(TENSORS)}
    outs = {key: torch.empty(SHAPE, dtype=torch.float8_e4m3fn) for key in state}
    outs |= {f"{key}_scale_inv": torch.empty([size // BLOCK for size in SHAPE]) for key in state}
    fp8 = sw.BlockFP8("*")
    with (
        volume.share("fp8", state, quantize=fp8) as share,
        volume.share("delta", state, quantize=fp8, delta=True) as with_delta,
    ):
        times = time_in_turns(
            {
                "publish": functools.partial(publish_next, share),
                "publish, delta=True": functools.partial(publish_next, with_delta),
                "PyTorch, by tensor": functools.partial(in_pytorch, state, outs, SHAPE[0]),
                "PyTorch, by 128 rows": functools.partial(in_pytorch, state, outs, BLOCK),
            }
        )
        pulled = {key: torch.empty_like(each) for key, each in outs.items()}
        with client.subscribe("fp8", pulled) as subscription:
            wire = subscription.pull().wire_bytes
    for key, out in outs.items():
        if not torch.equal(out.view(torch.uint8), pulled[key].view(torch.uint8)):
            raise SystemExit(f"'{key}' differs from PyTorch's")

    values = TENSORS * SHAPE[0] * SHAPE[1]
    print(f"\n{dtype}, {values >> 20} Mi values, wire {wire / (2 * values):.4f}x of bfloat16")
    print(f"{'':22}  median ms    min    max  over publish")
    for name, each in times.items():
        median = statistics.median(each)
        print(
            f"{name:22}  {1000 * median:9.1f}  {1000 * min(each):5.1f}  {1000 * max(each):5.1f}"
            f"  {median / statistics.median(times['publish']):11.1f}x"
        )


def main() -> None:
    print(f"PyTorch {torch.__version__} with {torch.get_num_threads()} threads")
    with (
        sw.Registry() as registry,
        sw.Volume(registry.address) as volume,
        sw.Client(registry.address) as client,
    ):
        for dtype in (torch.bfloat16, torch.float32):
            measure(volume, client, dtype)


if __name__ == "__main__":
    main()
