"""Recipes in and out of YAML."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from jaxprec.data.files import find_file, read_text
from jaxprec.errors import InputError
from jaxprec.train.schema import AtomsRecipe, Recipe
from jaxprec.train.validation import validate

# On the command line these are taken as typed: a folder may be called 007, or hold a `#`.
_PATH_KEYS = {"run_dir", "init_from", "data.path", "data.eval_path", "data.cache_dir"}


def load_recipe(
    path: Path | str,
    overrides: Sequence[str] = (),
    built_in: Mapping[str, Path] | None = None,
    *,
    needs_data: bool = True,
) -> Recipe:
    """Read a recipe file and apply `key=value` overrides, whose values are YAML.

    `built_in` are the recipes that `extends` can name without a path.
    """
    path = find_file(path)
    values = _read(path, built_in or {}, ())
    values.setdefault("run_dir", f"runs/{path.name.partition('.')[0]}")
    for override in overrides:
        _apply(values, override)
    if (values.get("benchmark") is True or not needs_data) and isinstance(values.get("data"), dict):
        values["data"]["path"] = values["data"].get("path") or "unread"
    has_atoms = isinstance(values.get("data"), dict) and values["data"].get("format") == "extxyz"
    return validate(AtomsRecipe if has_atoms else Recipe, values)


def _read(path: Path, built_in: Mapping[str, Path], heirs: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in heirs:
        raise InputError(f"{path} extends itself, directly or through others. Break the circle.")
    values = _parse(read_text(path), str(path))
    if not isinstance(values, dict):
        found = "is empty" if values is None else "is not a recipe"
        raise InputError(f"{path} {found}. A recipe is YAML with lines like `seed: 0`.")
    # A section with every line commented out parses as null.
    values = {key: value for key, value in values.items() if value is not None}
    if (name := values.pop("extends", None)) is None:
        return values
    parent = built_in.get(str(name)) or find_file(path.parent / Path(str(name)).expanduser())
    inherited = _read(parent, built_in, (*heirs, path.resolve()))
    inherited.pop("run_dir", None)
    return _merged(inherited, values)


def _merged(base: Any, changes: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    # Another class, or another kind of scaling, has other options.
    if any(key in base and changes.get(key, base[key]) != base[key] for key in ("name", "kind")):
        return changes
    return base | {key: _merged(base.get(key), value) for key, value in changes.items()}


def to_yaml(values: Mapping[str, Any]) -> str:
    yaml, text = _yaml(), io.StringIO()
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(values, text)
    return text.getvalue()


def _yaml() -> YAML:
    # The pure loader is YAML 1.2, in which 1e-4 is a number. It also refuses a repeated key.
    return YAML(typ="safe", pure=True)


def _parse(text: str, source: str) -> Any:
    try:
        # Text pasted from a web page is often indented with no-break spaces.
        return _yaml().load(text.replace("\N{NO-BREAK SPACE}", " "))
    except (YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{source}, line {mark.line + 1}" if mark and "\n" in text else source
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        fix = " Indent with spaces, not tabs." if "'\\t'" in problem else ""
        raise InputError(f"{where} is not valid YAML: {problem}.{fix}") from None


def _apply(values: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not (key and equals):
        raise InputError(f"An override is key=value, such as train.steps=100, not {override!r}.")
    *sections, name = key.split(".")
    for depth, section in enumerate(sections, 1):
        if values.get(section) is None:
            values[section] = {}
        values = values[section]
        if not isinstance(values, dict):
            owner = ".".join(sections[:depth])
            raise InputError(
                f"Unknown recipe key {key!r}: {owner} is a value. Write {owner}=VALUE."
            )
    as_typed = key in _PATH_KEYS and text not in ("", "null")
    values[name] = text if as_typed else _parse(text, f"The value in {override!r}")
