"""The built-in recipes, which are the YAML files beside this one."""

from pathlib import Path

from jaxprec.errors import InputError, suggest

_FOLDER = Path(__file__).parent

__all__: list[str] = []


def built_in_recipes() -> dict[str, Path]:
    return {path.stem: path for path in _FOLDER.glob("*.yaml")}


def recipe_names() -> list[str]:
    return sorted(built_in_recipes())


def find_recipe(name: str) -> Path:
    """The file of a built-in recipe, or else `name` as a path."""
    if name in recipe_names():
        return _FOLDER / f"{name}.yaml"
    path = Path(name).expanduser()
    if not (path.exists() or path.suffix or len(path.parts) > 1):
        raise InputError(f"There is no recipe or file {name!r}. {suggest(name, recipe_names())}")
    return path
