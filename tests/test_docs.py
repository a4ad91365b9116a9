"""The manual's examples run, and its links lead somewhere."""

import re
from types import ModuleType, SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest
import torch
from torch import nn

import fusedbn
from fusedbn._fusions import affine
from fusedbn._fusions.catalogue import FUSIONS
from tests.backends import HAS_GPU, KERNEL_DEVICE
from tests.manual import PAGES, ROOT, backend_without_inductor, examples_of, tokens_of

# tests/recipes and tests/harness/test_recipe.py follow these, each in the setting that it needs.
FOLLOWED_ELSEWHERE = ("recipes.md", "benchmarks.md")
WITH_EXAMPLES = [page for page in PAGES if page.name not in FOLLOWED_ELSEWHERE and any(examples_of(page))]
C = 256


def readers_names():
    """What the examples take the reader to have. A new example may need an entry here."""
    conv, bn = nn.Conv2d(C, C, 1), nn.BatchNorm2d(C)
    x = torch.randn(2, C, 4, 4)
    layers = {"conv1": conv, "conv2": conv, "bn1": bn, "bn2": bn, "linear": nn.Linear(4, 4), "bn": bn}
    names = {"torch": torch, "nn": nn, "fusedbn": fusedbn, "fused": fusedbn.fused, "conv": conv, "bn": bn}
    names |= {
        "model": nn.Sequential(conv, bn, nn.ReLU()),
        "x": x,
        "input": x,
        "identity": torch.randn_like(x),
    }
    names |= {"conv_weight": conv.weight, "conv_bias": conv.bias, **dict(bn.named_buffers())}
    return names | {"self": SimpleNamespace(**layers, assumptions=SimpleNamespace(check=lambda model: None))}


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_examples_run(page, process_group, monkeypatch):
    if not HAS_GPU:
        monkeypatch.setattr(nn.Module, "cuda", lambda module: module)
        monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: tensor)
    imported = {}
    for heading, code in examples_of(page):
        for package in re.findall(r"\b(torchvision|timm)\b", code):
            pytest.importorskip(package)
        with torch.device(KERNEL_DEVICE):
            given = readers_names()
        names = imported | given
        with backend_without_inductor():
            exec(compile(code, f"{page.name}, under {heading}", "exec"), names)
            if forward := names.pop("forward", None):
                forward(given["self"], given["x"])
            if names["model"] is not given["model"] and "models." not in code:  # It is compiled when called.
                names["model"](given["x"])
        imported = {name: value for name, value in names.items() if name not in given}


def test_the_shown_preview_is_what_its_example_prints(capsys):
    page = ROOT / "docs" / "backend.md"
    exec(dict(examples_of(page))["Why was a layer not fused?"], readers_names())
    (shown,) = (token.content for token in tokens_of(page) if token.info == "text")
    assert capsys.readouterr().out.startswith(shown)


def test_the_fusion_that_the_reader_adds_is_used(request):
    class Negated(nn.BatchNorm2d):
        def forward(self, x):
            return torch.relu(-super().forward(x))

    def pattern():
        return fusedbn.preview(Negated(C), torch.randn(4, C, 8, 8)).sites[0].pattern

    assert "relu" not in pattern()
    negation = ModuleType("negation")
    exec(dict(examples_of(ROOT / "docs" / "architecture.md"))["Without a new kernel"], vars(negation))
    FUSIONS.insert(FUSIONS.index(affine) + 1, negation)
    request.addfinalizer(lambda: FUSIONS.remove(negation))
    assert pattern() == "BatchNorm + scale + relu"


def anchors_of(page):
    """As GitHub makes them from the headings."""
    tokens = tokens_of(page)
    headings = [tokens[i + 1] for i, token in enumerate(tokens) if token.type == "heading_open"]
    texts = ["".join(part.content for part in heading.children) for heading in headings]
    return {re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in texts}


def dead_links(page):
    parts = [part for token in tokens_of(page) for part in token.children or ()]
    for address in filter(None, (part.attrGet("href") or part.attrGet("src") for part in parts)):
        link = urlsplit(unquote(address))
        target = page.parent / link.path if link.path else page
        if not link.scheme and (
            not target.exists() or (link.fragment and link.fragment not in anchors_of(target))
        ):
            yield address


def test_no_link_or_anchor_is_dead():
    assert [(page.name, address) for page in PAGES for address in dead_links(page)] == []


def test_dead_ones_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `b.c`'s\n\n|[1](#a-bcs) [2](#d)|\n|-|\n\n[3](page.md#a-bcs) ![4](e.png) [5](https://f)"
    )
    assert list(dead_links(page)) == ["#d", "e.png"]
