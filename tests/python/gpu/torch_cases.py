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


def follow(address, pipe):
    """A worker with half of the columns, which sends what it holds after each step."""
    out = torch.zeros(1024, 512, dtype=torch.bfloat16, device=DEVICE)
    part = sw.Part("w", out, sw.Slice((0, 512), (1024, 512)), global_shape=(1024, 1024))
    with sw.Client(address) as client, client.subscribe("model", part) as subscription:
        for stages in iter(pipe.recv, None):
            report = (subscription.stage if stages else subscription.pull)(verify=True)
            if stages:
                subscription.commit()
            share = report.wire_bytes / report.useful_bytes
            pipe.send((report.method, share, out.view(torch.int16).cpu().numpy()))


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

    def test_block_fp8_has_the_bits_that_torch_computes(self):
        weight = torch.randn(384, 256, device=DEVICE).bfloat16()
        quantize = sw.BlockFP8(keys=["w"])
        self.volume.share("model", {"w": weight}, quantize=quantize).publish(1)
        # On a GPU, torch divides by a number by multiplying with its reciprocal.
        blocks = weight.cpu().float().reshape(3, 128, 2, 128)
        scales = blocks.abs().amax(dim=(1, 3), keepdim=True) / 448
        codes = (blocks / scales).to(torch.float8_e4m3fn).reshape(384, 256)
        got = self.client.get("model/w", device=DEVICE, verify=True)
        assert torch.equal(got.view(torch.uint8).cpu(), codes.view(torch.uint8))
        assert torch.equal(self.client.get("model/w_scale_inv"), scales.reshape(3, 2))

    def test_another_process_follows_by_deltas_pulled_and_staged(self):
        weight = torch.randn(1024, 1024, device=DEVICE)
        share = self.volume.share("model", {"w": weight}, dtype=torch.bfloat16, delta=True)
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        worker = context.Process(target=follow, args=(self.address, theirs), daemon=True)
        worker.start()
        theirs.close()
        for version, stages in enumerate([False, False, True, True], 1):
            with share.update(version):
                weight += torch.rand_like(weight) < 0.01
            ours.send(stages)
            method, wire_share, held = ours.recv()
            assert (held == weight[:, 512:].bfloat16().view(torch.int16).cpu().numpy()).all()
            assert version == 1 or (method == "delta" and wire_share < 0.03), (method, wire_share)
        ours.send(None)
        worker.join()

    def test_a_staged_version_goes_live_with_its_commit(self):
        weights = numbered(300, 1000)
        share = self.volume.share("model", {"w": weights})
        share.publish(1)
        for memory in ("device", "pinned", "host"):
            out = torch.zeros(1000, 300, dtype=torch.int32, device=DEVICE).T
            with self.client.subscribe("model", {"w": out}) as subscription:
                subscription.stage(memory=memory)
                assert not out.any()
                assert subscription.commit() == 1
            assert torch.equal(out, weights)

    def test_verifying_finds_one_changed_bit(self):
        weights = numbered(2048, 1031)
        self.volume.share("model", {"w": weights}, digest=True).publish(1)
        for device in {DEVICE, "cpu"}:
            got = self.client.get("model/w", device=device, verify=True)
            assert torch.equal(got.cpu(), weights.cpu())
        weights.data[1001, 517] ^= 1
        with self.assertRaises(sw.VerifyFailed):
            self.client.get("model/w", device=DEVICE, verify=True)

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
