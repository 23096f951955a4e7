"""Times publish and pull with and without verifying, on one host."""

import statistics
import time

import numpy as np

import shardwire as sw

SHAPE = (2048, 1024)
TENSORS = 32
ROUNDS = 5


def measure(registry: str, transport: str, ranks: int, digest: bool, verify: bool) -> list[float]:
    """The median seconds of a publish, and of the first pull of each version."""
    with sw.Volume(registry) as volume, sw.Client(registry, transports=[transport]) as client:
        sources = {f"w{key}": volume.empty(SHAPE, np.int32) for key in range(TENSORS)}
        for key, tensor in enumerate(sources.values()):
            tensor[:] = np.arange(tensor.size).reshape(SHAPE) + key
        mine = sw.MeshSlice(mesh=(ranks,), placements=["S(1)"], coordinate=(0,))
        shape = sw.local_shape(mine, SHAPE)
        parts = [sw.Part(key, np.zeros(shape, np.int32), mine) for key in sources]
        times = []
        with volume.share("model", sources, digest=digest) as share:
            subscription = client.subscribe("model", parts)
            for version in range(ROUNDS + 1):
                start = time.perf_counter()
                share.publish(version)
                published = time.perf_counter()
                subscription.pull(version=version, verify=verify)
                times.append((published - start, time.perf_counter() - published))
    return [statistics.median(column) for column in zip(*times[1:], strict=True)]


def main() -> None:
    print(f"{TENSORS * SHAPE[0] * SHAPE[1] * 4 >> 20} MiB")
    print("transport  reads  digest  verify  publish ms  pull ms")
    with sw.Registry() as registry:
        for transport in ("local", "tcp"):
            for ranks in (1, 4):
                for digest, verify in ((False, False), (False, True), (True, True)):
                    publish, pull = measure(registry.address, transport, ranks, digest, verify)
                    print(
                        f"{transport:9}  1/{ranks:<3}  {digest!s:6}  {verify!s:6}"
                        f"  {1000 * publish:10.1f}  {1000 * pull:7.1f}",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
