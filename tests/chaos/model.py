"""Tensors in which every element tells its job, its version and its place."""

from dataclasses import dataclass

import numpy as np

import shardwire as sw

KEYS = 4
SHAPE = (256, 256)
VERSIONS_PER_JOB = 1 << 20

# Odd, so that multiplying by them loses no bit.
_PLACE_FACTOR = np.uint32(0x9E3779B1)
_STAMP_FACTOR = np.uint32(0x85EBCA6B)
_STAMP_INVERSE = np.uint32(pow(int(_STAMP_FACTOR), -1, 1 << 32))
_PLACES = np.arange(KEYS * SHAPE[0] * SHAPE[1], dtype=np.uint32).reshape(KEYS, *SHAPE)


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


class Weights:
    """One cell of the first `keys` tensors."""

    def __init__(self, cell, allocate=np.zeros, keys=KEYS):
        (top, left), (height, width) = cell.box.offsets, cell.box.shape
        self._places = _PLACES[:keys, top : top + height, left : left + width] * _PLACE_FACTOR
        self.tensors = [allocate((height, width), np.dtype("int32")) for _ in range(keys)]
        self.parts = [
            sw.Part(f"w{key}", tensor, cell.box, SHAPE) for key, tensor in enumerate(self.tensors)
        ]

    def write(self, key, job, version):
        stamp = (job * VERSIONS_PER_JOB + version) * int(_STAMP_FACTOR) % (1 << 32)
        self.tensors[key][:] = (self._places[key] + np.uint32(stamp)).view(np.int32)

    def poison(self):
        for tensor in self.tensors:
            tensor[:] = -1

    def snapshot(self):
        return np.stack(self.tensors)

    def stamp(self):
        """The one (job, version) for which every bit is right."""
        stamps = (self.snapshot().view(np.uint32) - self._places) * _STAMP_INVERSE
        if stamps.min() != stamps.max():
            found = [divmod(int(stamp), VERSIONS_PER_JOB) for stamp in np.unique(stamps)[:4]]
            raise AssertionError(f"wrong weights: a mix of (job, version) such as {found}")
        return divmod(int(stamps.flat[0]), VERSIONS_PER_JOB)
