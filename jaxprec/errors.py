"""Errors that a user can act on. The command line prints them without a traceback."""

import difflib
import importlib.util
from collections.abc import Iterable


class JaxprecError(Exception):
    """Base class. The message gives the rule, the offending value and the fix."""


class InputError(JaxprecError, ValueError):
    """An argument, a recipe or a file breaks a rule."""


class PrecisionError(InputError, TypeError):
    """A value that must be FP32, or an integer, arrived as something narrower."""


class TrainingError(JaxprecError, RuntimeError):
    """A run cannot go on."""


class MissingExtra(JaxprecError, ImportError):
    """An optional dependency is not installed."""


def require_extra(extra: str, *modules: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise MissingExtra(
                f"This needs {module}, which is not installed. Install jaxprec's `{extra}` extra: "
                f'in a clone, pip install -e ".[{extra}]"'
            )


def suggest(name: str, choices: Iterable[str], prefix: str = "") -> str:
    """A sentence that offers the choice nearest to a misspelt name, or else all of them."""
    choices = list(dict.fromkeys(choices))
    if nearest := difflib.get_close_matches(name, choices, n=1):
        return f"Did you mean {'.'.join(filter(None, [prefix, nearest[0]]))!r}?"
    return f"Choose from: {', '.join(choices)}." if choices else "There is nothing to choose from."


def check_choice(what: str, value: object, choices: Iterable[str]) -> None:
    choices = list(choices)
    if value not in choices:
        raise InputError(f"Unknown {what} {value!r}. {suggest(str(value), choices)}")
