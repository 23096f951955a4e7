"""Tensors for tests."""

import math

import torch

FLOATING = [
    torch.float64,
    torch.float32,
    torch.bfloat16,
    torch.float16,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
]
COMPLEX = [torch.complex32, torch.complex64, torch.complex128]
INTEGRAL = [
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.uint16,
    torch.int16,
    torch.uint32,
    torch.int32,
    torch.uint64,
    torch.int64,
]
DTYPES = FLOATING + COMPLEX + INTEGRAL


def numbered(*shape, start=0):
    """Every element differs from every other."""
    return torch.arange(start, start + math.prod(shape), dtype=torch.float32).reshape(shape)


def random_bits(shape, dtype):
    limit = 2 if dtype == torch.bool else 256
    raw = torch.randint(limit, (math.prod(shape) * dtype.itemsize,), dtype=torch.uint8)
    return raw.view(dtype).reshape(shape)


def bits_of(tensor):
    row_major = tensor.detach().clone(memory_format=torch.contiguous_format)
    return row_major.reshape(-1).view(torch.uint8)


def identical(left, right):
    same_form = (left.dtype, left.shape) == (right.dtype, right.shape)
    return same_form and (left.numel() == 0 or torch.equal(bits_of(left), bits_of(right)))
