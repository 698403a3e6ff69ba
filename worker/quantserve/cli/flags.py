"""Turn settings dataclasses into a command's flags."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import fields, is_dataclass
from typing import Annotated, Any, get_type_hints

import typer

from quantserve.errors import OptionError
from quantserve.options import EngineOptions
from quantserve.settings import Rules, build, flag_name


def with_options(command: Callable[..., None]) -> Callable[..., None]:
    """Expand each parameter that is a settings dataclass into flags, and pass the command its instance."""
    hints = get_type_hints(command, include_extras=True)
    groups = {name: hint for name, hint in hints.items() if isinstance(hint, type) and is_dataclass(hint)}
    parameters = [
        parameter.replace(annotation=hints[name], kind=inspect.Parameter.KEYWORD_ONLY)
        for name, parameter in inspect.signature(command).parameters.items()
        if name not in groups
    ]
    parameters += (parameter for group in groups.values() for parameter in _parameters(group))

    @functools.wraps(command)
    def run(**values: Any) -> None:
        if EngineOptions in groups.values() and not values["model"]:
            raise OptionError("Name a model: a path, or a hub id such as HuggingFaceTB/SmolLM2-360M-Instruct.")
        instances = {
            name: build(group, {each.name: values.pop(each.name) for each in fields(group)})
            for name, group in groups.items()
        }
        command(**instances, **values)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _parameters(group: type) -> Iterator[inspect.Parameter]:
    hints = get_type_hints(group)
    for each in fields(group):
        if "rules" not in each.metadata:
            argument = typer.Argument(metavar="MODEL", help="A folder, a GGUF file, or a hub id: OWNER/NAME[:Q4_K_M].")
            yield _parameter("model", str | None, argument, None)
            continue
        yield _flag(each.name, hints[each.name], each.default, each.metadata["rules"])


def _flag(name: str, hint: Any, default: Any, rules: Rules) -> inspect.Parameter:
    spelling = flag_name(name)
    if hint == tuple[str, ...]:  # typer repeats a flag only for a list
        hint = list[str] | None
        default = list(default) or None
    elif rules.parse is not None:  # `build` parses the text
        hint = str | None
        default = default or None
    elif (hint is bool and default) or hint == bool | None:
        spelling += "/" + flag_name(f"no_{name}")
    spellings = [spelling]
    if rules.short:
        spellings.append(rules.short)
    help = rules.help
    if rules.choices:
        help += f" One of: {', '.join(rules.choices)}."
    info = typer.Option(*spellings, help=help, show_default=default not in (None, False))
    return _parameter(name, hint, info, default)


def _parameter(name: str, hint: Any, info: Any, default: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[hint, info])
