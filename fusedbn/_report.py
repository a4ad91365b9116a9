"""What `explain` and the backend say of each BatchNorm."""

from collections import Counter
from dataclasses import dataclass


@dataclass(frozen=True)
class Site:
    """One call of a BatchNorm layer."""

    name: str
    residual: bool = False
    activation: str | None = None
    reason: str | None = None  # Why no activation was fused.

    @property
    def pattern(self) -> str:
        return " + ".join(["BatchNorm", *["add"] * self.residual, *filter(None, [self.activation])])


@dataclass(frozen=True)
class Outcome(Site):
    """One BatchNorm of a graph. `reason` says why it is not fused, or why no more is fused with it."""

    fused: bool = False
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    ending: tuple[str, ...] = ()  # the consumers
    stores_product: bool = True
    operators: tuple[str, ...] = ()
    norm: str = "BatchNorm"  # or what it is called with other statistics

    @property
    def pattern(self) -> str:
        parts = [*self.before, self.norm, *self.after, *["add"] * self.residual, self.activation]
        if not self.stores_product:
            parts[0] = f"{parts[0]} (never stored)"
        return " + ".join(filter(None, [*parts, *self.ending])) if self.fused else "not fused"


@dataclass(frozen=True, repr=False)
class Report:
    """What `explain` found. Print it, or read `sites`."""

    sites: tuple[Site, ...]

    def __repr__(self) -> str:
        rows = [(site.name or "(the model)", site.pattern, site.reason or "") for site in self.sites]
        if not rows:
            return "The model has no BatchNorm."
        names, patterns = (max(len(row[column]) for row in rows) for column in (0, 1))
        lines = [f"{name:{names}}  {pattern:{patterns}}  {reason}".rstrip() for name, pattern, reason in rows]
        totals = Counter(site.pattern for site in self.sites).most_common()
        return "\n".join([*lines, "", ", ".join(f"{count} x {pattern}" for pattern, count in totals)])
