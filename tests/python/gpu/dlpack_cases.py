"""GPU tensors of a DLPack producer, on whichever libcuda.so.1 is found. It needs no framework."""

import multiprocessing
import threading
import unittest

import shardwire as sw
from arrays import Array, Stream, enter_context

ONES, TWOS = 0x01010101, 0x02020202


def numbered(height, width):
    return [[y * width + x for x in range(width)] for y in range(height)]


def filled(value, height=4, width=6):
    return [[value] * width for _ in range(height)]


def read_columns(address, transport):
    enter_context()
    out = Array.of(filled(-1, 40, 20))
    with sw.Client(address, transports=transport) as client:
        report = client.get_batch(sw.Part("w", out, sw.Slice((0, 7), (40, 20))))
    return out.rows(), report.method


class OnGpu(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        enter_context()

    def keep(self, opened):
        self.addCleanup(opened.close)
        return opened

    def setUp(self):
        self.address = self.keep(sw.Registry()).address
        self.volume = self.keep(sw.Volume(self.address))
        self.client = self.keep(sw.Client(self.address))

    def read(self, key):
        return Array.from_dlpack(self.client.get(key, device=0, framework="dlpack")).rows()

    def test_strided_views_are_sources_and_destinations(self):
        source = Array.of(numbered(5, 7))
        for copy in (True, False):
            self.volume.put("w", Array(source.address, (4, 3), (7, 2), offset=1), copy=copy)
            parent = Array.of(filled(-1, 3, 5))
            self.client.get_async("w", out=Array(parent.address, (4, 3), (1, 5))).wait()
            assert parent.rows() == [[1, 8, 15, 22, -1], [3, 10, 17, 24, -1], [5, 12, 19, 26, -1]]

    def test_another_process_reads_it(self):
        self.volume.put("w", Array.of(numbered(40, 50)), copy=False)
        expected = [row[7:27] for row in numbered(40, 50)]
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            assert pool.apply(read_columns, (self.address, "local")) == (expected, "direct")
            assert pool.apply(read_columns, (self.address, "tcp")) == (expected, "pack")

    def test_a_new_tensor_lies_on_the_device_that_is_named(self):
        self.volume.put_batch({"w": Array.of(numbered(2, 3)), "note": b"text"})
        assert self.client.get("w", framework="dlpack").__dlpack_device__() == (1, 0)
        fetched = self.client.fetch_async(["w", "note"], device="cuda", framework="dlpack").wait()
        assert Array.from_dlpack(fetched.values["w"]).rows() == numbered(2, 3)
        assert fetched.values["note"] == b"text"

        held = self.volume.empty((4, 6), "int32", device="cuda:0", framework="dlpack")
        Stream().fill_slowly(Array.from_dlpack(held), 1)
        self.volume.put("held", held, copy=False)
        assert self.read("held") == filled(ONES)

    def test_wrong_devices_and_streams_are_refused(self):
        out = Array.of(filled(0))
        self.volume.put("w", out)
        for error, words, options in [
            (sw.InvalidArgument, "'tpu' is unknown", {"device": "tpu"}),
            (sw.InvalidArgument, "no GPU cuda:99", {"device": 99, "framework": "dlpack"}),
            (sw.InvalidArgument, "not both", {"device": "cuda", "out": out}),
            (sw.InvalidArgument, "stream must be", {"stream": "side", "out": out}),
            (sw.Unsupported, "numpy", {"device": "cuda", "framework": "numpy"}),
        ]:
            with self.subTest(words), self.assertRaisesRegex(error, words):
                self.client.get("w", **options)

    def test_publishing_waits_for_the_stream(self):
        weights, side = Array.of(filled(0)), Stream()
        share = self.volume.share("model", {"w": weights})
        for version, stream in enumerate([side, side.ptr, [Stream(), side], None], 1):
            with share.update(version, stream=stream):
                side.fill_slowly(weights, version)
            assert self.read("model/w") == filled(version * ONES)
        share.retract()
        side.fill_slowly(weights, 9)
        self.volume.put("w", weights, stream=side)
        assert self.read("w") == filled(9 * ONES)

    def test_reading_waits_for_earlier_users_of_the_destination(self):
        self.volume.share("model", {"w": Array.of(filled(TWOS))}).publish(1)
        out, side = Array.of(filled(0)), Stream()
        subscription = self.client.subscribe("model", {"w": out})
        for read in (
            subscription.pull,
            lambda: subscription.pull_async(stream=side).wait(),
            lambda: self.client.get("model/w", out=out, stream=side),
        ):
            side.fill_slowly(out, 1)
            read()
            side.synchronize()
            assert out.rows() == filled(TWOS)

    def test_a_stream_that_hangs_gives_a_timeout(self):
        weights, stuck, released = Array.of(filled(1)), Stream(), threading.Event()
        stuck.after(released.wait)
        try:
            with self.assertRaisesRegex(sw.Timeout, "earlier work on the GPU"):
                self.volume.put("w", weights, stream=stuck, timeout=0.05)
        finally:
            released.set()
            stuck.synchronize()

    def test_staging_can_be_forbidden(self):
        self.volume.put("w", Array.of(numbered(4, 6)))
        out = Array.of(filled(0))
        strict = self.keep(sw.Client(self.address, transports="tcp", require_gpu_direct=True))
        with self.assertRaisesRegex(sw.Unsupported, "require_gpu_direct"):
            strict.get("w", out=out)
        assert out.rows() == filled(0)
        self.keep(sw.Client(self.address, require_gpu_direct=True)).get("w", out=out)
        assert out.rows() == numbered(4, 6)
        strict = self.keep(sw.Volume(self.address, transports="tcp", require_gpu_direct=True))
        with self.assertRaisesRegex(sw.Unsupported, "require_gpu_direct"):
            strict.put("other", out)


if __name__ == "__main__":
    unittest.main()
