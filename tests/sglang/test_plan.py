"""Loaders that look at values, as those for SGLang's FP8 experts do, which need a GPU to run."""

from types import SimpleNamespace

import pytest
import torch

import shardwire as sw
from shardwire.integrations.sglang._plan import Plan


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(2, 2))
        self.scales = torch.nn.Parameter(torch.ones(2))

    def load_weights(self, weights):
        for name, tensor in weights:
            if name == "weight":
                self.weight.data.copy_(tensor)
            elif tensor > 0:
                self.scales.data[int(name)] = tensor


@pytest.mark.parametrize(("scales", "unwritten"), [(["0", "1"], []), (["0"], ["scales"])])
@torch.no_grad()
def test_what_untraced_keys_leave_out_is_found_after_the_load(scales, unwritten):
    config = SimpleNamespace(hf_config=None, quantization=None)
    keys = {"weight": sw.TensorType("float32", (2, 2))}
    keys |= dict.fromkeys(scales, sw.TensorType("float32", ()))
    plan = Plan(SimpleNamespace(model=Scaled(), model_config=config), keys)
    assert plan.unwritten == []
    plan.begin(ignore=[])
    plan.load([(key, torch.tensor(3.0)) for key in scales])
    assert plan.unwritten_by_loader() == unwritten
