"""Real torch tensors on a real GPU, under whichever allocator the environment chooses.

With --rehearse it runs on the CPU instead, which checks only these tests themselves.
"""

import contextlib
import multiprocessing
import sys
import tempfile
import unittest

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import shardwire as sw

DEVICE = "cpu" if "--rehearse" in sys.argv else "cuda"
needs_streams = unittest.skipIf(DEVICE == "cpu", "the CPU has no streams")


def numbered(*shape):
    count = torch.Size(shape).numel()
    return torch.arange(count, dtype=torch.int32, device=DEVICE).reshape(shape)


def reads_exactly(address, transport):
    expected = numbered(5120, 5120)[1:, 3:]
    with sw.Client(address, transports=transport) as client:
        whole = client.get("w", out=torch.empty_like(expected))
        turned = torch.empty(96, 5119, dtype=torch.int32, device=DEVICE).T
        client.get("w", slice=sw.Slice((0, 200), (5119, 96)), out=turned)
        host = client.get("w", slice=sw.Slice((7, 0), (300, 5117)))
    pairs = (whole, expected), (turned, expected[:, 200:296]), (host, expected[7:307].cpu())
    return [torch.equal(got, wanted) for got, wanted in pairs]


def keep_busy():
    torch.cuda._sleep(200_000_000)


class OnGpu(unittest.TestCase):
    def setUp(self):
        stack = contextlib.ExitStack()
        self.addCleanup(stack.close)
        self.address = stack.enter_context(sw.Registry()).address
        self.volume = stack.enter_context(sw.Volume(self.address))
        self.client = stack.enter_context(sw.Client(self.address))

    def test_another_process_reads_a_view_of_100_mib(self):
        self.volume.put("w", numbered(5120, 5120)[1:, 3:], copy=False)
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            for transport in ("local", "tcp"):
                assert pool.apply(reads_exactly, (self.address, transport)) == [True] * 3

    def test_new_tensors_keep_their_form(self):
        source = numbered(2, 3, 4, 5).bfloat16().contiguous(memory_format=torch.channels_last)
        self.volume.put_batch({"w": source.requires_grad_(), "empty": numbered(0, 3)})
        got = self.client.get("w", device=DEVICE)
        assert torch.equal(got, source)
        assert (got.device, got.stride(), got.requires_grad) == (
            source.device,
            (60, 1, 15, 3),
            True,
        )
        assert self.client.get("empty", device=source.device).shape == (0, 3)
        held = self.volume.empty((3, 4), torch.int32, device=DEVICE).copy_(numbered(3, 4))
        self.volume.put("held", held, copy=False)
        assert torch.equal(self.client.get("held"), numbered(3, 4).cpu())

    def test_a_module_is_cast_as_torch_casts_it(self):
        def network():
            return torch.nn.Sequential(*(torch.nn.Linear(33, 33) for _ in range(200))).to(DEVICE)

        trainer, worker = network(), network().bfloat16()
        share = self.volume.share("model", trainer, dtype=torch.bfloat16)
        subscription = self.client.subscribe("model", worker)
        for version in (1, 2):
            with share.update(version), torch.no_grad():
                for parameter in trainer.parameters():
                    parameter.normal_()
            assert subscription.pull().version == version
            pairs = zip(worker.parameters(), trainer.parameters(), strict=True)
            assert all(torch.equal(got, wanted.bfloat16()) for got, wanted in pairs)

    def test_an_adopted_module_trains_and_is_read(self):
        with torch.device("meta"):
            worker = torch.nn.Linear(1024, 4096)
        trainer = torch.nn.Linear(1024, 4096, device=DEVICE)
        optimizer, before = torch.optim.SGD(trainer.parameters(), lr=1), trainer.weight.cpu() + 0
        allocated = torch.cuda.memory_allocated() if DEVICE == "cuda" else None
        self.volume.adopt(trainer)
        assert allocated is None or torch.cuda.memory_allocated() <= allocated - before.nbytes
        with self.volume.share("model", trainer).update(1):
            trainer.weight.sum().backward()
            optimizer.step()
        self.client.subscribe("model", self.volume.adopt(worker, device=DEVICE)).pull()
        assert worker.weight.device == trainer.weight.device
        assert torch.equal(worker.weight.cpu(), before - 1)

    def test_memory_that_went_back_to_the_driver_is_not_read_again(self):
        for value in range(3):
            tensor = torch.full((8 << 20,), value, dtype=torch.int32, device=DEVICE)
            self.volume.put("w", tensor, copy=False)
            assert torch.equal(self.client.get("w", out=torch.empty_like(tensor)), tensor)
            self.client.delete_key("w")
            del tensor
            torch.cuda.empty_cache()

    def test_a_dtensor_is_its_local_shard(self):
        with tempfile.TemporaryDirectory() as folder:
            dist.init_process_group("gloo", f"file://{folder}/store", rank=0, world_size=1)
            self.addCleanup(dist.destroy_process_group)
            mesh = init_device_mesh(DEVICE, (1,))
            self.volume.put("w", DTensor.from_local(numbered(6, 8), mesh, [Shard(0)]))
            out = DTensor.from_local(-numbered(6, 8), mesh, [Shard(1)])
            assert torch.equal(self.client.get("w", out=out).to_local(), numbered(6, 8))

    @needs_streams
    def test_the_current_stream_is_waited_for_unless_another_is_named(self):
        weights, out = numbered(1 << 20), numbered(1 << 20)
        share = self.volume.share("model", {"w": weights})
        subscription = self.client.subscribe("model", {"w": out})
        side = torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(side), share.update(1):
            keep_busy()
            weights.fill_(1)
        assert self.client.get("model/w").eq(1).all()
        with share.update(2, stream=side), torch.cuda.stream(side):
            keep_busy()
            weights.fill_(2)
        assert self.client.get("model/w").eq(2).all()
        with torch.cuda.stream(side):
            keep_busy()
            out.fill_(-1)
            subscription.pull()
        torch.cuda.synchronize()
        assert out.eq(2).all()


if __name__ == "__main__":
    unittest.main(argv=[word for word in sys.argv if word != "--rehearse"])
