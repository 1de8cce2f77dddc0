"""The classes that a recipe names, and their options checked against their signatures."""

import dataclasses
import inspect
import pkgutil
from collections.abc import Mapping
from typing import Any

import pydantic

from jaxprec.errors import InputError, suggest
from jaxprec.recipe.own_code import import_source
from jaxprec.recipe.schema import STRICT, Component
from jaxprec.recipe.validation import validate

Classes = Mapping[str, type | str]
"""Built-in names. One that needs an extra has its import path in place of its class."""

_SUPPLIED = ("rngs", "policy")


@dataclasses.dataclass(frozen=True)
class Resolved:
    """A class and its arguments. `options` are those arguments as recipe keys, with defaults."""

    cls: type
    arguments: Mapping[str, Any]
    options: Mapping[str, Any]

    def build(self, **supplied: Any) -> Any:
        """Passes on those of `supplied` that the class asks for."""
        wanted = _parameters(self.cls)
        return self.cls(**self.arguments, **{k: v for k, v in supplied.items() if k in wanted})


def resolve(
    section: str, component: Component, built_in: Classes, offered: Mapping[str, Any] | None = None
) -> Resolved:
    """Options are the class's keyword arguments, or the fields of its one argument `config`.

    Those of `offered` that the class has replace the component's own.
    """
    if component.name is None:
        raise InputError(
            f"The recipe needs {section}.name. Set it in the file, or add {section}.name=VALUE to "
            "the command."
        )
    cls = _find_class(f"{section}.name", component.name, built_in)
    parameters = {
        name: parameter
        for name, parameter in _parameters(cls).items()
        if name not in ("self", *_SUPPLIED)
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }
    takes_config = list(parameters) == ["config"] and dataclasses.is_dataclass(
        parameters["config"].annotation
    )
    kind = parameters["config"].annotation if takes_config else _schema(parameters)
    names = [field.name for field in dataclasses.fields(kind)] if takes_config else parameters
    taken = {name: value for name, value in (offered or {}).items() if name in names}
    given = {**(component.model_extra or {}), **taken}
    checked = validate(_model({section: (kind, ...)}), {section: given})
    value = getattr(checked, section)
    arguments = (
        {"config": value}
        if takes_config
        else {n: getattr(value, n) for n in value.model_fields_set}
    )
    # A user's defaults may be anything, so only a config's are written down.
    options = checked.model_dump(mode="json", exclude_unset=not takes_config)[section]
    return Resolved(cls, arguments, options)


def _parameters(cls: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(cls.__init__, eval_str=True).parameters
    except NameError:  # An annotation names something that is imported only for type checkers.
        parameters = inspect.signature(cls.__init__).parameters
        return {name: parameter.replace(annotation=Any) for name, parameter in parameters.items()}


def _model(fields: dict[str, Any]) -> type[pydantic.BaseModel]:
    config = pydantic.ConfigDict(**STRICT, arbitrary_types_allowed=True, protected_namespaces=())
    return pydantic.create_model("Options", __config__=config, **fields)


def _schema(parameters: Mapping[str, inspect.Parameter]) -> type[pydantic.BaseModel]:
    return _model(
        {
            name: (
                Any if parameter.annotation is parameter.empty else parameter.annotation,
                ... if parameter.default is parameter.empty else parameter.default,
            )
            for name, parameter in parameters.items()
        }
    )


def _find_class(key: str, name: str, built_in: Classes) -> type:
    if name in built_in:
        found = built_in[name]
        return pkgutil.resolve_name(found) if isinstance(found, str) else found
    source, _, attribute = name.rpartition(":" if ":" in name else ".")
    if not source:
        raise InputError(
            f"Unknown {key} {name!r}. {suggest(name, built_in)} "
            "For a class of your own, write module:Class or file.py:Class."
        )
    module = import_source(key, source)
    classes = {label: value for label, value in vars(module).items() if isinstance(value, type)}
    if attribute not in classes:
        raise InputError(f"{source} has no class {attribute!r}. {suggest(attribute, classes)}")
    return classes[attribute]
