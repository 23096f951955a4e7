"""Rules, which say from a tensor's name how tensor parallelism cuts it."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, get_args

from shardwire._arguments import integer
from shardwire._errors import InvalidArgument

Cut = Literal["chunks", "heads", "kv_heads", "vocabulary", "nothing"]
Size = int | str | Callable[[Any], int]


@dataclass(frozen=True)
class Section:
    """A stretch of a tensor's cut dim: the rank's share of `count` units of `width` indices.

    A size is a number, the name of a setting in the config, or a function of the config.
    """

    count: Size
    width: Size = 1
    _: KW_ONLY
    layer: str = ""
    """The layer whose key it comes from, if the tensor fuses several: "q_proj" for "qkv_proj".
    Sections that come from one key are all of that key, in order."""
    by: Cut = "chunks"
    """Which units a rank gets: as in `torch.chunk`, as in `heads_of_rank` or `padded_vocab`, or,
    with "nothing", all of them."""

    def __post_init__(self) -> None:
        if self.by not in get_args(Cut):
            raise InvalidArgument(f"by must be one of {get_args(Cut)}, not {self.by!r}")
        for name, size in (("count", self.count), ("width", self.width)):
            if not isinstance(size, str) and not callable(size):
                integer(size, name)


@dataclass(frozen=True)
class Rule:
    """How the tensors whose names end in one of `patterns` are cut.

    A pattern is a glob that begins at the start of the name or after a dot.
    """

    patterns: str | Sequence[str]
    dim: int | None = None
    """The dim that is cut. With None, every rank holds all of the tensor."""
    sections: Sequence[Section] = ()
    """What lies along `dim`, in order. With none, each rank has an equal chunk of one key."""
    _: KW_ONLY
    stacked: bool = False
    """Dim 0 has the rank's experts. A "{}" in a section's layer stands for the expert's id."""
    model_type: str = "*"
    """The rule holds only if the config's `model_type` matches this glob."""

    def __post_init__(self) -> None:
        patterns = (self.patterns,) if isinstance(self.patterns, str) else self.patterns
        if not _is_list_of(patterns, str) or not patterns:
            raise InvalidArgument(f"a rule needs a pattern or a list of them, not {patterns!r}")
        if not _is_list_of(self.sections, Section):
            raise InvalidArgument(f"sections must be a list of Sections, not {self.sections!r}")
        if self.dim is None and self.sections:
            raise InvalidArgument(f"the rule for '{patterns[0]}' has sections, and so needs a dim")
        if self.dim is not None and integer(self.dim, "dim") == 0 and self.stacked:
            raise InvalidArgument(f"the rule for '{patterns[0]}' cuts dim 0, which has the experts")
        if any(section.by == "vocabulary" for section in self.sections) and (
            self.dim != 0 or len(self.sections) > 1
        ):
            raise InvalidArgument("a vocabulary must be the only section of dim 0")
        object.__setattr__(self, "patterns", tuple(patterns))
        object.__setattr__(self, "sections", tuple(self.sections))


def _is_list_of(values: object, kind: type) -> bool:
    return isinstance(values, Sequence) and all(isinstance(value, kind) for value in values)


class RuleTable:
    """Finds the first rule that matches a name."""

    def __init__(self, rules: Iterable[Rule], model_type: str) -> None:
        self._rules = [rule for rule in rules if fnmatch.fnmatchcase(model_type, rule.model_type)]
        self._patterns = [
            re.compile("|".join(fnmatch.translate(f"*.{each}") for each in rule.patterns))
            for rule in self._rules
        ]

    def find(self, name: str) -> Rule | None:
        dotted = f".{name}"
        pairs = zip(self._rules, self._patterns, strict=True)
        return next((rule for rule, pattern in pairs if pattern.match(dotted)), None)


def _entry(config: Any, name: str) -> Any:
    return config.get(name) if isinstance(config, Mapping) else getattr(config, name, None)


class Config:
    """The language model's settings as attributes, whether the config is an object or a dict."""

    def __init__(self, config: Any) -> None:
        self._whole, self._text = config, _entry(config, "text_config")

    def get(self, *names: str) -> Any:
        """The first of these settings that the config has, or None."""
        found = (_entry(config, name) for name in names for config in (self._text, self._whole))
        return next((value for value in found if value is not None), None)

    def first(self, *names: str) -> Any:
        if (value := self.get(*names)) is None:
            raise InvalidArgument(f"the config has no {names[0]}")
        return value

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self.first(name)

    def size(self, size: Size) -> int:
        if isinstance(size, str):
            return int(self.first(size))
        return integer(size(self) if callable(size) else size, "a section's size")

    def weight_block(self) -> Any:
        """The rows and columns that share a scale, if the config says."""
        return _entry(self.get("quantization_config"), "weight_block_size")

    def ties_head(self) -> bool:
        # The head belongs to the whole model, so here its config outranks the text model's.
        tied = _entry(self._whole, "tie_word_embeddings")
        return bool(self.get("tie_word_embeddings") if tied is None else tied)
