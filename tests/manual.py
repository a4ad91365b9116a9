"""Reads the manual's pages, and runs their examples."""

import contextlib
from pathlib import Path
from unittest import mock

from markdown_it import MarkdownIt

from fusedbn._graph.backend import backend

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def tokens_of(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text("utf-8"))


def examples_of(page):
    """Each Python block, with the heading that it stands under."""
    tokens, heading = tokens_of(page), None
    for token, following in zip(tokens, [*tokens[1:], None], strict=True):
        if token.type == "heading_open":
            heading = following.content
        elif token.type == "fence" and token.info == "python":
            yield heading, token.content


@contextlib.contextmanager
def backend_without_inductor():
    """Its code for the CPU takes minutes to build. Gives a list of what the backend reports meanwhile."""
    sites, call = [], type(backend).__call__

    def without_inductor(self, module, inputs, mode=None, options=None, **keywords):
        options = {"report": lambda report: sites.extend(report.sites), **(options or {}), "inductor": False}
        return call(self, module, inputs, mode, options, **keywords)

    with mock.patch.object(type(backend), "__call__", without_inductor):
        yield sites
