"""What `explain`, `preview` and the backend say of each BatchNorm."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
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

    @property
    def description(self) -> str:
        """As it is printed."""
        return self.pattern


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
    in_cudnn: bool = False  # PyTorch computes the convolution before it, of which only the bias is fused
    bytes: int = 0  # of its result. Only `preview` counts them.

    @property
    def pattern(self) -> str:
        parts = [*self.before, self.norm, *self.after, *["add"] * self.residual, self.activation]
        if not self.stores_product:
            parts[0] = f"{parts[0]} (never stored)"
        return " + ".join(filter(None, [*parts, *self.ending])) if self.fused else "not fused"

    @property
    def description(self) -> str:
        return self.pattern.replace("conv", "conv (in cuDNN)", 1) if self.in_cudnn else self.pattern


@dataclass(frozen=True, repr=False)
class Report:
    """What `explain` or the backend found. Print it, or read `sites`."""

    sites: tuple[Site, ...]

    def __repr__(self) -> str:
        if not self.sites:
            return "The model has no BatchNorm."
        rows = [("layer", "fused", "why no more")]
        rows += [(site.name or "(the model)", site.description, site.reason or "") for site in self.sites]
        names, patterns = (max(len(row[column]) for row in rows) for column in (0, 1))
        lines = [f"{name:{names}}  {pattern:{patterns}}  {reason}".rstrip() for name, pattern, reason in rows]
        meanings = [meaning for words, meaning in _MEANINGS.items() if any(words in line for line in lines)]
        return "\n".join([*lines, "", *self._summary(), *meanings])

    def _summary(self) -> list[str]:
        totals = Counter(site.description for site in self.sites).most_common()
        return [", ".join(f"{count} x {pattern}" for pattern, count in totals)]


@dataclass(frozen=True, repr=False)
class Preview(Report):
    """What `preview` found. Print it, or read `sites` and `fused_share`."""

    sites: tuple[Outcome, ...]
    graphs: int = 1
    in_16_bits: bool = True
    training: bool = True

    @property
    def fused_share(self) -> float:
        """Of the bytes that BatchNorm layers write. A layer's time follows its bytes."""
        return self._share(site for site in self.sites if site.fused)

    def _share(self, sites: Iterable[Outcome]) -> float:
        return sum(site.bytes for site in sites) / max(1, sum(site.bytes for site in self.sites))

    def _by_share(self, sites: Iterable[Outcome], label: Callable[[Outcome], str | None]) -> list[str]:
        groups = defaultdict(list)
        for site in sites:
            groups[label(site)].append(site)
        ordered = sorted(groups.items(), key=lambda item: -self._share(item[1]))
        return [f"{self._share(group):6.0%} {len(group):4} x {text}" for text, group in ordered]

    def _summary(self) -> list[str]:
        fused, left = ([site for site in self.sites if site.fused == wanted] for wanted in (True, False))
        mebibytes = sum(site.bytes for site in self.sites) / 2**20
        lines = [
            f"The backend would fuse {len(fused)} of {len(self.sites)} BatchNorm calls, which give "
            f"{self.fused_share:.0%} of the {mebibytes:,.1f} MiB that BatchNorm outputs.",
            *self._by_share(fused, lambda site: site.description),
        ]
        if left:
            lines += ["It would not fuse the others:", *self._by_share(left, lambda site: site.reason)]
        if self.graphs > 1:
            lines.append(
                f"torch.compile cuts the model into {self.graphs} graphs, and nothing is fused across a cut. "
                "With fullgraph=True, it says where."
            )
        if not self.in_16_bits:
            lines.append('This is without autocast. To see 16 bits, call it under torch.autocast("cpu").')
        if not self.training:
            lines.append(
                "The model is in eval mode, where less is fused. To see training, call model.train()."
            )
        return lines


_MEANINGS = {
    "in cuDNN": "in cuDNN: PyTorch computes the convolution, and only its bias is fused.",
    "never stored": "never stored: that result is not written to memory; kernels work from its inputs.",
    "two gradients": "two gradients: the result is used twice, and the kernels add up its gradients.",
    "that adds it": "the BatchNorm that adds it: two BatchNorms are added, and one kernel applies both.",
    "convolution after it": "the convolution after it: that convolution normalises its input as it reads it.",
    "shortcut's gradient": "the shortcut's gradient: backward adds it to the gradient of the layer's input.",
    "+ gate": "gate: a multiplication by a value for each sample or channel, as in squeeze-excite.",
    "what Inductor fuses": "what Inductor fuses: torch.compile's next kernel normalises as it reads.",
    "this cpu tensor": "Only tensors on a GPU are fused. fusedbn.preview(model, x) works on any machine.",
    "left to Inductor": "left to Inductor: torch.compile's own kernels are as fast there.",
}
