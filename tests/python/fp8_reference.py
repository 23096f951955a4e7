"""Block FP8 of a whole tensor, in plain PyTorch."""

import torch

from tensors import identical


def quantized(weight, block=(128, 128), eps=1e-4, scale="float32"):
    """The codes and the scales."""
    *leading, rows, columns = weight.shape
    padded = torch.nn.functional.pad(weight.float(), (0, -columns % block[1], 0, -rows % block[0]))
    blocks = padded.reshape(*leading, -1, block[0], padded.shape[-1] // block[1], block[1])
    scales = blocks.abs().amax((-3, -1), keepdim=True).clamp(min=eps) / 448
    if scale == "ue8m0":
        scales = scales.double().log2().ceil().exp2().float()
    codes = (blocks / scales).to(torch.float8_e4m3fn).reshape(padded.shape)
    return codes[..., :rows, :columns], scales.squeeze((-3, -1))


def quantized_state(state, keys, **settings):
    result = dict(state)
    for key in keys:
        result[key], result[f"{key}_scale_inv"] = quantized(state[key].detach(), **settings)
    return result


def varied(*shape, dtype=torch.bfloat16, seed=0):
    """Values of many sizes, so that each piece of a block has another maximum."""
    generator = torch.Generator().manual_seed(seed)
    sizes = torch.randint(-20, 4, shape, generator=generator).float().exp2()
    return (torch.randn(shape, generator=generator) * sizes).to(dtype)


def differences(client, name, expected):
    """The keys of a share that are not just as expected."""
    published = {key.removeprefix(f"{name}/") for key in client.keys(f"{name}/")}
    both = published & set(expected)
    wrong = {key for key in both if not identical(client.get(f"{name}/{key}"), expected[key])}
    return sorted(wrong | (published ^ set(expected)))
