"""Jinja as chat templates expect it, with no way out and with bounds on time and size. Templates come from anyone."""

from __future__ import annotations

import functools
import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

CPU_SECONDS = 2.0
MAX_CHARACTERS = 1 << 26
_MAX_WIDTH = 4096  # of padding and indentation
_DEADLINE = "<deadline>"  # a variable that no template can name
_PADDERS = {"batch", "center", "expandtabs", "indent", "ljust", "rjust", "round", "slice", "to_bytes", "zfill"}
_WIDE_FIELD = re.compile(r"[%:][^%{}\s]{0,8}?(\d{5}|[*{])")


class SandboxedTemplate:
    def __init__(self, source: str) -> None:
        environment = _Environment()
        tree = environment.parse(source)
        self.literals = [node.data for node in tree.find_all(nodes.TemplateData)]
        self.literals += [node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)]
        tree = _AddChecks().visit(tree).set_environment(environment)
        self._template = environment.from_string(tree)
        self.variables = meta.find_undeclared_variables(tree)

    def render(self, variables: Mapping[str, Any]) -> str:
        pieces, size = [], 0
        for piece in self._template.generate({**variables, _DEADLINE: time.thread_time() + CPU_SECONDS}):
            _check_size(size := size + len(piece))
            pieces.append(piece)
        return "".join(pieces)


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "%"})

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[loopcontrols, _Generation])
        for name in self.filters.keys() & {*_PADDERS, "format", "join", "replace"}:
            self.filters[name] = _guarded(name, self.filters[name])
        self.filters.update(tojson=_to_json, checked=_checked, each_checked=_each_checked)
        self.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
        del self.globals["lipsum"]

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:  # type: ignore[override]
        pieces = list(pieces)
        _check_size(sum(map(len, pieces)))
        return "".join(pieces)

    def call(self, context: Context, function: Any, /, *args: Any, **keywords: Any) -> Any:  # type: ignore[override]
        method = getattr(function, "__wrapped__", function)
        if isinstance(owner := getattr(method, "__self__", None), str | int):
            _check_growth(method.__name__, [owner, *args, *keywords.values()])
        return super().call(context, function, *args, **keywords)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "%":
            _check_growth("format", [left])
        elif isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            _check_size(bits, _MAX_WIDTH)
        elif isinstance(left, Sized) or isinstance(right, Sized):
            _check_size(len(left) * right if isinstance(left, Sized) else left * len(right), MAX_CHARACTERS // 64)
        return super().call_binop(context, operator, left, right)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's part for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _AddChecks(NodeTransformer):
    """Looks at the clock in every turn of a loop, and at the size of everything that can grow."""

    def generic_visit(self, node: nodes.Node, *args: Any, **keywords: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _filtered(node.iter, "each_checked")
        elif isinstance(node, nodes.Add | nodes.Concat | nodes.Filter):
            return _filtered(node, "checked")
        elif isinstance(node, nodes.Macro):
            node.body.insert(0, nodes.ExprStmt(_filtered(nodes.Const(None), "checked"), lineno=node.lineno))
        return node


def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=getattr(node, "lineno", 1))


@jinja2.pass_context
def _checked(context: Context, value: Any) -> Any:
    if time.thread_time() > context[_DEADLINE]:
        _refuse(f"it ran for more than {CPU_SECONDS:g} seconds")
    if isinstance(value, str | list | tuple):
        _check_size(len(value), MAX_CHARACTERS if isinstance(value, str) else MAX_CHARACTERS // 64)
    return value


@jinja2.pass_context
def _each_checked(context: Context, values: Iterable[Any]) -> Iterator[Any]:
    return (_checked(context, value) for value in values)


def _guarded(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def guarded(*args: Any, **keywords: Any) -> Any:
        args = tuple(list(value) if isinstance(value, Iterator) else value for value in args)
        values = args[1:] if hasattr(function, "jinja_pass_arg") else args
        _check_growth(name, [*values, *keywords.values()])
        return function(*args, **keywords)

    return guarded


def _check_growth(name: str, values: list[Any]) -> None:
    """Refuse beforehand the few operations whose result can dwarf their input."""
    strings = [value for value in values if isinstance(value, str)]
    if name in _PADDERS:
        _check_size(max((abs(value) for value in values[1:] if isinstance(value, int)), default=0), _MAX_WIDTH)
    elif name == "replace" and len(strings) == 3:
        _check_size(strings[0].count(strings[1]) * len(strings[2]))
    elif name == "join" and len(values) >= 2 and all(isinstance(value, Sized) for value in values[:2]):
        _check_size(len(values[0]) * len(values[1]))
        _check_size(sum(len(item) for value in values[:2] for item in value if isinstance(item, str)))
    elif name.startswith("format") and isinstance(values[0], str) and _WIDE_FIELD.search(values[0]):
        _refuse("it formats too wide a field")


def _check_size(size: int, limit: int = MAX_CHARACTERS) -> None:
    if size > limit:
        _refuse("it builds too large a value")


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    _check_size(indent if isinstance(indent, int) else len(indent or ""), 16)
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
