"""Tensors in which every element tells its job, its place and the version that last changed it."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

import shardwire as sw

KEYS = 4
SHAPE = (256, 256)
VERSIONS_PER_JOB = 1 << 20
SPARSE_PERIOD = 50
FP8, FP8_KEY = np.dtype(ml_dtypes.float8_e4m3fn), "q"
BLOCK = 32
"""It divides every cell. Blocks that straddle need a process group, which no kill would spare."""

# Odd, so that multiplying by them loses no bit.
_PLACE_FACTOR = np.uint32(0x9E3779B1)
_STAMP_FACTOR = np.uint32(0x85EBCA6B)
_STAMP_INVERSE = np.uint32(pow(int(_STAMP_FACTOR), -1, 1 << 32))
_PLACES = np.arange((KEYS + 1) * np.prod(SHAPE), dtype=np.uint32).reshape(-1, *SHAPE)


@dataclass(frozen=True)
class Cell:
    """One box of a grid over each tensor. Numbers beyond the grid are replicas."""

    rows: int = 1
    columns: int = 1
    number: int = 0

    @property
    def box(self):
        height, width = SHAPE[0] // self.rows, SHAPE[1] // self.columns
        row, column = divmod(self.number % (self.rows * self.columns), self.columns)
        return sw.Slice((row * height, column * width), (height, width))

    def of(self, places):
        (top, left), (height, width) = self.box.offsets, self.box.shape
        return places[..., top : top + height, left : left + width] * _PLACE_FACTOR


@dataclass(frozen=True)
class Style:
    """How a job shares its model."""

    copy: bool = False
    delta: bool = False
    quantises: bool = False
    """If not, it publishes the same codes and scales, which `quantised` has computed."""


STYLES = (
    Style(delta=True, quantises=True),
    Style(),
    Style(delta=True, copy=True),
    Style(quantises=True),
    Style(delta=True),
    Style(),
    Style(delta=True, copy=True, quantises=True),
    Style(copy=True),
)


def style_of(job):
    return STYLES[job % len(STYLES)]


def _words(places, job, version):
    """With deltas, a step changes only one element in `SPARSE_PERIOD`."""
    period = SPARSE_PERIOD if style_of(job).delta else 1
    age = (version - (places >> 8).astype(np.int64)) % period
    stamps = job * VERSIONS_PER_JOB + np.maximum(version - age, 0)
    return (places + stamps.astype(np.uint32) * _STAMP_FACTOR).view(np.int32)


def quantised(values):
    """The codes and scales of block FP8, without shardwire."""
    blocks = values.reshape(len(values) // BLOCK, BLOCK, -1, BLOCK)
    scales = np.maximum(np.abs(blocks).max(axis=(1, 3)), np.float32(1e-4)) / np.float32(448)
    return (blocks / scales[:, None, :, None]).astype(FP8).reshape(values.shape), scales


class Weights:
    """One cell of the first `keys` tensors."""

    def __init__(self, cell, allocate=np.zeros, keys=KEYS):
        self._places = cell.of(_PLACES[:keys])
        self.tensors = [allocate(cell.box.shape, np.dtype("int32")) for _ in range(keys)]
        self.parts = [
            sw.Part(f"w{key}", tensor, cell.box, SHAPE) for key, tensor in enumerate(self.tensors)
        ]

    def write(self, key, job, version):
        self.tensors[key][:] = _words(self._places[key], job, version)

    def poison(self):
        for part in self.parts:
            part.tensor[:] = -1

    def flip_a_bit(self, dice):
        data = dice.choice(self.parts).tensor.reshape(-1).view(np.uint8)
        data[dice.randrange(len(data))] ^= 1 << dice.randrange(8)

    def snapshot(self):
        return b"".join(part.tensor.tobytes() for part in self.parts)

    def stamp(self):
        """The one (job, version) for which every bit is right."""
        words = np.stack(self.tensors)
        stamps = (words.view(np.uint32) - self._places) * _STAMP_INVERSE
        newest = divmod(int(stamps.max()), VERSIONS_PER_JOB)
        if (wrong := words != _words(self._places, *newest)).any():
            found = [divmod(int(stamp), VERSIONS_PER_JOB) for stamp in np.unique(stamps[wrong])[:4]]
            raise AssertionError(f"wrong weights: (job, version) {newest}, mixed with {found}")
        return newest


class Model(Weights):
    """Has a weight in block FP8 too. With `quantises`, it holds the float32 values instead."""

    def __init__(self, cell, allocate=np.zeros, quantises=False):
        super().__init__(cell, allocate)
        self._fp8_places, self._quantises = cell.of(_PLACES[KEYS]), quantises
        box, float32 = cell.box, np.dtype("float32")
        weight = allocate(box.shape, float32 if quantises else FP8)
        self._fp8 = [sw.Part(FP8_KEY, weight, box, SHAPE)]
        if not quantises:
            offsets, shape, whole = (
                tuple(n // BLOCK for n in each) for each in (box.offsets, box.shape, SHAPE)
            )
            scales, where = allocate(shape, float32), sw.Slice(offsets, shape)
            self._fp8.append(sw.Part(f"{FP8_KEY}_scale_inv", scales, where, whole))
        self.parts += self._fp8

    def _fp8_of(self, job, version):
        values = _words(self._fp8_places, job, version).astype(np.float32) / np.float32(1 << 31)
        return zip(self._fp8, [values] if self._quantises else quantised(values), strict=True)

    def write_fp8(self, job, version):
        for part, right in self._fp8_of(job, version):
            part.tensor[:] = right

    def stamp(self):
        stamp = super().stamp()
        for part, right in self._fp8_of(*stamp):
            is_right = part.tensor.tobytes() == right.tobytes()
            assert is_right, f"wrong weights: '{part.key}' is not of (job, version) {stamp}"
        return stamp
