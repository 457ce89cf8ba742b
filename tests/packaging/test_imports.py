"""What each way in imports, seen in a fresh process."""

import subprocess
import sys


def imported_by(program, after=""):
    watched = f"import sys\n{after}\nbefore = set(sys.modules)\n{program}\nprint(*set(sys.modules) - before)"
    output = subprocess.check_output([sys.executable, "-c", watched], text=True)
    return set(output.splitlines()[-1].split())


def packages(modules):
    return {name.partition(".")[0] for name in modules} - sys.stdlib_module_names


def test_a_loss_imports_nothing_beyond_torch():
    modules = imported_by(
        "from socrates_fast import SocratesLoss, WithIndex\n"
        "SocratesLoss(1)(torch.zeros(1, 3, requires_grad=True), *torch.zeros(2, 1).long()).backward()",
        after="import torch",
    )
    # Nor more of torch: its compiler alone takes as long to import as the rest of it.
    assert packages(modules) == {"socrates_fast", "socrates_kernels"}
    assert not modules & {"socrates_fast.metrics", "socrates_fast.selection", "socrates_kernels.gpu"}


def test_help_imports_nothing_heavy():
    modules = imported_by(
        "from socrates_fast.cli import app\n"
        "for command in [[], *([each.name] for each in app.registered_commands)]:\n"
        "    assert app([*command, '--help'], standalone_mode=False) == 0"
    )
    assert "typer" in modules
    assert not packages(modules) & {"torch", "numpy", "scipy", "sklearn", "matplotlib", "duckdb", "triton"}
