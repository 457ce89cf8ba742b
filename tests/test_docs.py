"""The manual's examples and the docstrings' run, and its links lead somewhere.

A page's blocks run in order, in one folder. Of a shell block only the `socrates-fast` lines count. In an
`sh` block they run, and must succeed unless they end in `# exits N`. A `bash` block is too slow, or needs a
GPU or a network, and is only parsed. An `sql` block that begins with `-- NAME.sql` is saved under that name.
"""

import doctest
import re
import shlex
from pathlib import Path
from textwrap import dedent
from urllib.parse import unquote

import pytest
import typer
from matplotlib.figure import Figure

from socrates_fast.cli import app
from tests import manual_files

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
SOURCES = sorted((ROOT / "socrates_fast").rglob("*.py"))
FENCED = re.compile(r"^ *```(\w*)[^\n]*\n(.*?)^ *``` *$", re.MULTILINE | re.DOTALL)


def text_of(page):
    return page.read_text(encoding="utf-8")


def blocks(page):
    """Each block's language and code. Blank lines in front make a traceback give the line in the page."""
    text = text_of(page)
    return [
        (block[1], "\n" * text.count("\n", 0, block.start(2)) + dedent(block[2]))
        for block in FENCED.finditer(text)
    ]


def commands(code):
    """The arguments of each command, the file that takes its output, and the status that it should give."""
    for line in code.replace("\\\n", " ").splitlines():
        if line.startswith("socrates-fast "):
            arguments = shlex.split(line, comments=True)[1:]
            output = arguments[-1] if arguments[-2:-1] == [">"] else None
            status = re.search(r"#.*\bexits (\d)", line)
            yield arguments[:-2] if output else arguments, output, int(status[1]) if status else 0


def parse(arguments):
    command = typer.main.get_command(app).commands[arguments[0]]
    command.make_parser(typer.Context(command)).parse_args(arguments[1:])


@pytest.fixture(autouse=True)
def _no_interpreter(monkeypatch):
    """A reader has not switched Triton's interpreter on, and it would slow `verify` down."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


@pytest.fixture
def run(cli, tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Drawing is tested elsewhere, and would take most of the time.
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", save_blank)
    store = tmp_path_factory.getbasetemp() / "manual"
    store.mkdir(exist_ok=True)

    def run_command(arguments, output, expected):
        manual_files.provide(arguments, store, tmp_path)
        status, printed, errors = cli(*arguments, *(["--epochs", 1] if arguments[0] == "train" else []))
        assert status == expected, f"socrates-fast {shlex.join(arguments)}\n{printed}{errors}"
        if output:
            Path(output).write_text(printed, encoding="utf-8")

    def run_page(page):
        namespace = {"__name__": "__main__"}
        for language, code in blocks(page):
            if language == "python":
                exec(compile(code, page, "exec"), namespace)
            elif language == "sql" and (name := re.match(r"\s*-- (\S+\.sql)", code)):
                Path(name[1]).write_text(code, encoding="utf-8")
            elif language == "sh":
                for command in commands(code):
                    run_command(*command)
            elif language == "bash":
                for arguments, _, _ in commands(code):
                    parse(arguments)

    return run_page


def save_blank(figure, path, save=Figure.savefig, **options):
    save(Figure(figsize=(0.1, 0.1)), path, format=options.get("format"))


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


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_the_code_runs(page, run):
    run(page)


@pytest.mark.parametrize(
    "module",
    [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in SOURCES if ">>> " in text_of(path)],
)
def test_the_docstring_examples_run(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.testmod(pytest.importorskip(module.removesuffix(".__init__")))
    assert attempted > failed == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_resolve(page):
    assert list(broken_links(page)) == []


def test_a_faulty_page_is_caught(tmp_path, run):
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


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ("sh\nsocrates-fast evaluate absent.npz", "absent.npz"),
        ("sh\nsocrates-fast evaluate val.npz  # exits 1", "evaluate val.npz"),
        ("bash\nsocrates-fast train --seed 1 \\\n  --no-such-flag", "no-such-flag"),
    ],
)
def test_a_faulty_command_is_caught(tmp_path, run, block, message):
    page = tmp_path / "page.md"
    page.write_text(f"```{block}\n```\n")
    with pytest.raises(Exception, match=message):
        run(page)
