"""`help()` suffices: whatever the API reference lists has a docstring that describes each argument."""

import inspect
import re
from functools import cached_property
from importlib import import_module
from pathlib import Path

import pytest

import socrates_fast as sf
from tests.release import surface

PAGES = sorted((Path(__file__).parents[1] / "docs" / "api").glob("*.rst"))
DIRECTIVE = re.compile(r"^\.\. auto(module|class|function):: (\S+)", re.MULTILINE)
SECTION = re.compile(r"^(Args|Keyword Args|Attributes):\n((?: .*\n?|\n)+)", re.MULTILINE)
ENTRY = re.compile(r"^ {4}([\w*\\][\w*\\, ]*?)(?: \(.*?\))?:(?: +|\n {5,})\S", re.MULTILINE)


def listed(page):
    """The classes and functions on a page of the reference."""
    found = {}
    for kind, path in DIRECTIVE.findall(page.read_text()):
        home, _, name = (path, "", "") if kind == "module" else path.rpartition(".")
        module = (
            pytest.importorskip(home, exc_type=ImportError) if "integrations" in home else import_module(home)
        )
        found |= {each: getattr(module, each) for each in ([name] if name else module.__all__)}
    return {name: value for name, value in found.items() if is_ours(value)}


def is_ours(value):
    is_code = inspect.isclass(value) or inspect.isroutine(value)
    return is_code and getattr(value, "__module__", "").startswith("socrates_")


def described(docstring, *sections):
    bodies = [body for title, body in SECTION.findall(docstring) if title in sections]
    return {name for body in bodies for names in ENTRY.findall(body) for name in re.findall(r"\w+", names)}


def call_faults(name, value, docstring):
    if not docstring:
        yield f"{name} has no docstring"
        return
    has_signature = not (inspect.isclass(value) and issubclass(value, Exception)) or "__init__" in vars(value)
    parameters = inspect.signature(value).parameters if has_signature else {}
    arguments = {each for each in parameters if each not in ("self", "cls") and not each.startswith("_")}
    if missing := arguments - described(docstring, "Args", "Keyword Args", "Attributes"):
        yield f"{name} does not describe {', '.join(sorted(missing))}"
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    if not takes_any and (stale := described(docstring, "Args", "Keyword Args") - arguments):
        yield f"{name} has no argument {', '.join(sorted(stale))}"


def own_docstring(cls, member):
    """The member's docstring in the package's own classes. One from torch says nothing of ours."""
    owners = [base for base in cls.__mro__ if is_ours(base) and member in vars(base)]
    return inspect.cleandoc(next(filter(None, (getattr(base, member).__doc__ for base in owners)), ""))


def faults(name, value):
    docstring = inspect.cleandoc(value.__doc__ or "")
    yield from call_faults(name, value, docstring)
    for member in surface.members(value) if inspect.isclass(value) else []:
        attribute = getattr(value, member, None)
        if isinstance(attribute, property | cached_property):
            if not own_docstring(value, member) and member not in described(docstring, "Attributes"):
                yield f"{name}.{member} has no docstring"
        elif inspect.isroutine(attribute) and is_ours(attribute):
            yield from call_faults(f"{name}.{member}", attribute, own_docstring(value, member))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_public_argument_is_described(page):
    found = [fault for name, value in listed(page).items() for fault in faults(name, value)]
    assert not found, "\n".join(["", *found])


def test_the_reference_has_every_export_and_every_released_name():
    reference = {value for page in PAGES for value in listed(page).values()}
    public = [getattr(sf, name) for name in sf.__all__]
    for path, names in surface.MODULES.items():
        module = import_module(path)
        public += [getattr(module, name) for name in names or module.__all__]
    assert [value for value in public if is_ours(value) and value not in reference] == []


def test_a_faulty_docstring_is_caught():
    class Faulty:
        """Summary.

        Args:
            a: Described, over
                b: two lines.
            c:
            gone: Described.
        """

        __module__ = "socrates_fast"

        def __init__(self, a, b, c): ...

        def method(self): ...

        method.__module__ = __module__

        @property
        def size(self): ...

    assert list(faults("Faulty", Faulty)) == [
        "Faulty does not describe b, c",
        "Faulty has no argument gone",
        "Faulty.method has no docstring",
        "Faulty.size has no docstring",
    ]
