"""A verl platform that stands in for a GPU. VERL_USE_EXTERNAL_MODULES makes verl import it."""

import types

import torch
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import PlatformRegistry


def _nothing(*arguments, **options):
    pass


@PlatformRegistry.register(platform="cpu")
class Cpu(PlatformCUDA):
    device_name = "cpu"
    device_module = types.SimpleNamespace(
        is_available=lambda: False,
        get_device_name=lambda: "CPU",
        mem_get_info=lambda: (0, 0),
        memory_allocated=lambda: 0,
        memory_reserved=lambda: 0,
        empty_cache=_nothing,
        synchronize=_nothing,
    )
    set_allocator_settings = empty_cache = synchronize = _nothing

    def is_available(self):
        return True

    def current_device(self):
        return torch.device("cpu")

    def communication_backend_name(self):
        return "gloo"

    def is_ipc_supported(self):
        return False
