import re
import shlex

import typer

import socrates_fast as sf
from socrates_fast.cli import app


def test_the_version_is_printed(cli):
    assert cli("--version") == (0, f"socrates-fast {sf.__version__}\n", "")


def test_the_help_lists_the_commands_in_the_order_of_use_each_with_an_example_that_parses(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    shown = re.sub(r"\x1b\[[\d;]*m", "", cli("--help")[1])
    examples = [shlex.split(line) for line in re.findall(r"socrates-fast ([a-z][^│|\n]*)", shown)]
    commands = typer.main.get_command(app).commands
    assert [words[0] for words in examples] == list(commands)
    assert list(commands)[:4] == ["train", "threshold", "evaluate", "apply"]
    for name, *arguments in examples:
        commands[name].make_context(name, arguments)
