"""Block FP8: how a trainer quantises its weights as it publishes them."""

import json
import numbers
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, Literal

from shardwire import _native
from shardwire._arguments import checked_key, integers
from shardwire._errors import InvalidArgument, Unsupported
from shardwire._tensors.dtypes import dtype_name

_SUPPORTED = {
    "quant_method": ("fp8",),
    "fmt": ("e4m3", None),
    "activation_scheme": ("dynamic", None),
    "scale_fmt": ("float", "ue8m0", None),
    "expert_dtype": ("fp8", None),
}
_REGEX_AS_GLOB = {".*": "*", r"\d+": "[0-9]*", r"\.": "."}


def _patterns(given: object, name: str) -> tuple[str, ...]:
    if isinstance(given, str):
        return (checked_key(given),)
    if not isinstance(given, Iterable) or isinstance(given, Mapping | bytes):
        raise InvalidArgument(f"{name} must be a list of keys or shell patterns, not {given!r}")
    return tuple(map(checked_key, given))


def _setting(config: Any, name: str) -> Any:
    value = config.get(name) if isinstance(config, Mapping) else getattr(config, name, None)
    return getattr(value, "value", value)  # transformers has an enum for the method.


def _read_config(path: Path) -> Any:
    path = path / "config.json" if path.is_dir() else path
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InvalidArgument(f"cannot read the config '{path}': {error}") from error


def _quantization_config(config: Any) -> Any:
    if isinstance(config, str | os.PathLike):
        config = _read_config(Path(config))
    for outer in (config, _setting(config, "text_config")):
        if (found := _setting(outer, "quantization_config")) is not None:
            return found
    if _setting(config, "quant_method") is None:
        raise InvalidArgument(
            "the config has no quantization_config or quant_method; give that of the FP8 checkpoint"
        )
    return config


def _as_glob(layer: str) -> str:
    """transformers takes the names of layers for regular expressions, and vLLM for plain names."""
    glob = layer.removeprefix("re:").removeprefix("^").removesuffix("$")
    if re.search(r"[\\|(){}+?]", re.sub(r"\\d\+|\\\.", "", glob)):
        raise Unsupported(f"cannot turn the config's '{layer}' into a shell pattern")
    for regex, replacement in _REGEX_AS_GLOB.items():
        glob = glob.replace(regex, replacement)
    return glob.strip(".")


@dataclass(frozen=True)
class BlockFP8:
    """For `share`: publishes each matching KEY as float8_e4m3fn, and its scales as KEY_scale_inv.

    There is a float32 scale for each `block` of the last two dims. It is max(amax, eps) / 448,
    which `scale="ue8m0"` rounds up to a power of two.
    """

    keys: str | Sequence[str] | None = None
    """Published keys, or shell patterns. With None: the weights of linear layers and stacked
    experts, but not those of embeddings, heads, routers and LoRA."""
    block: Sequence[int] = (128, 128)
    _: KW_ONLY
    exclude: str | Sequence[str] = ()
    """Exceptions, each a name or a pattern for some whole steps of a key, such as "layers.0"."""
    eps: float = 1e-4
    scale: Literal["float32", "ue8m0"] = "float32"

    def __post_init__(self) -> None:
        if self.keys is not None:
            object.__setattr__(self, "keys", _patterns(self.keys, "keys"))
            if not self.keys:
                raise InvalidArgument("keys is empty; leave it out to quantise all linear layers")
        object.__setattr__(self, "exclude", _patterns(self.exclude, "exclude"))
        object.__setattr__(self, "block", integers(self.block, "block"))
        if len(self.block) != 2:
            raise InvalidArgument(f"block must be (rows, columns), not {self.block}")
        if not isinstance(self.eps, numbers.Real) or isinstance(self.eps, bool):
            raise InvalidArgument(f"eps must be a number, not {self.eps!r}")
        if self.scale not in ("float32", "ue8m0"):
            raise InvalidArgument(f"scale must be 'float32' or 'ue8m0', not {self.scale!r}")
        native_settings(self)  # The engine checks the ranges.

    @classmethod
    def from_config(
        cls, config: Any, *, keys: str | Sequence[str] | None = None, eps: float = 1e-4
    ) -> "BlockFP8":
        """Quantises as a Hugging Face checkpoint in block FP8 is.

        `config` is its config or `quantization_config`, as an object or a dict, or the path of its
        folder or config.json. That gives the block, the kind of scale and the layers to exclude.
        """
        settings = _quantization_config(config)
        for name, supported in _SUPPORTED.items():
            value = _setting(settings, name)
            if (value.lower() if isinstance(value, str) else value) not in supported:
                raise Unsupported(
                    f"the config has {name}={value!r}, and block FP8 needs {supported[0]!r}"
                )
        if (block := _setting(settings, "weight_block_size")) is None:
            raise Unsupported("the config has no weight_block_size, so its scales are not by block")
        if keys is None and _setting(settings, "modules_to_convert"):
            raise Unsupported("the config has modules_to_convert; name all the weights in keys=")
        exclude = [
            _as_glob(layer)
            for name in ("modules_to_not_convert", "ignored_layers")
            for layer in _patterns(_setting(settings, name) or (), name)
        ]
        is_ue8m0 = str(_setting(settings, "scale_fmt")).lower() == "ue8m0"
        return cls(
            keys,
            integers(block, "weight_block_size"),
            exclude=tuple(dict.fromkeys(exclude)),
            eps=eps,
            scale="ue8m0" if is_ue8m0 else "float32",
        )

    def matches(self, key: str, shape: Sequence[int], dtype: object) -> bool:
        """Whether a share would quantise such a tensor. Raises if it would refuse to."""
        settings = native_settings(self)
        return settings.matches(checked_key(key), integers(shape, "shape"), dtype_name(dtype))


def native_settings(quantize: object) -> _native.BlockFP8:
    if not isinstance(quantize, BlockFP8):
        raise InvalidArgument(
            f"quantize must be a BlockFP8, not {quantize!r}; for a config, use BlockFP8.from_config"
        )
    rows, columns = quantize.block
    keys, is_ue8m0 = quantize.keys or (), quantize.scale == "ue8m0"
    return _native.BlockFP8(keys, quantize.exclude, rows, columns, float(quantize.eps), is_ue8m0)
