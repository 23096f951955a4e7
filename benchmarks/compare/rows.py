"""A ratio of two figures, and its target."""

import operator
from dataclasses import dataclass
from typing import Any

Figures = dict[str, Any]
MEMORIES = ("volume memory", "caller's memory")
RELATIONS = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "=": operator.eq}


@dataclass(frozen=True)
class Row:
    title: str
    measured: float | None
    """None if either side could not run."""
    against: float | None
    unit: str
    relation: str | None = None
    """None if the ratio has no target."""
    target: float = 1

    @property
    def ratio(self) -> float | None:
        return self.measured / self.against if self.measured is not None and self.against else None

    @property
    def verdict(self) -> str:
        if self.ratio is None:
            return "not run"
        if self.relation is None:
            return ""
        return "met" if RELATIONS[self.relation](self.ratio, self.target) else "MISSED"
