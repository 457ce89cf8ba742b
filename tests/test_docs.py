"""The manual's Python and the docstrings' examples run, and its links lead somewhere."""

import doctest
import re
from pathlib import Path
from textwrap import dedent
from urllib.parse import unquote

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SOURCES = sorted((ROOT / "socrates_fast").rglob("*.py"))
FENCED = re.compile(r"^ *```(\w*)[^\n]*\n(.*?)^ *``` *$", re.MULTILINE | re.DOTALL)


def text_of(page):
    return page.read_text(encoding="utf-8")


def python_blocks(page):
    """Each block after blank lines, so that a traceback gives its line in the page."""
    text = text_of(page)
    blocks = [block for block in FENCED.finditer(text) if block[1] in ("python", "py")]
    return ["\n" * text.count("\n", 0, block.start(2)) + dedent(block[2]) for block in blocks]


def run(page):
    namespace = {"__name__": "__main__"}
    for block in python_blocks(page):
        exec(compile(block, page, "exec"), namespace)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", text_of(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.strip().lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", text_of(page)))
    for link in re.findall(r'(?:\]\(|\b(?:src|href)=")(?!\w+:)([^\s)"]+)', prose):
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
            yield link


@pytest.mark.parametrize("page", list(filter(python_blocks, PAGES)), ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(page)


@pytest.mark.parametrize(
    "module",
    [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in SOURCES if ">>> " in text_of(path)],
)
def test_the_docstring_examples_run(module):
    failed, attempted = doctest.testmod(pytest.importorskip(module.removesuffix(".__init__")))
    assert attempted > failed == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_resolve(page):
    assert list(broken_links(page)) == []


def test_a_faulty_page_is_caught(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `top`\n```python\nzero = 0\n```\n```sh\nno python\n```\n"
        "- item\n  ```python\n  1 / zero\n  ```\n"
        "[a](page.md#the-top) [b](#lost) ![c](lost.png) [d](https://example.com) `[e](code)`\n"
    )
    with pytest.raises(ZeroDivisionError) as failure:
        run(page)
    assert failure.traceback[-1].lineno + 1 == 10
    assert list(broken_links(page)) == ["#lost", "lost.png"]
