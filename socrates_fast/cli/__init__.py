"""The `socrates-fast` command. Each command's module imports torch only when the command runs."""

import sys
import warnings
from importlib import import_module

import typer

COMMANDS = (
    "train",
    "verify",
    "bench",
    "evaluate",
    "threshold",
    "apply",
    "predict",
    "export",
    "compare",
    "suspects",
)

app = typer.Typer(
    help='Train, evaluate and ship classifiers that know when to say "I don\'t know".',
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.callback()
def _show_warnings_plainly() -> None:
    warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)


for _name in COMMANDS:
    app.command(_name)(getattr(import_module(f"{__name__}.{_name}"), _name))


def main() -> None:
    """Run the command line. Bad input exits with status 2 and one message."""
    try:
        app(prog_name="socrates-fast")
    except (ValueError, OSError, MemoryError) as error:
        print(f"error: {str(error) or 'there is not enough memory'}", file=sys.stderr)
        sys.exit(2)
