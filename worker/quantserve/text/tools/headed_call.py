"""Calls whose arguments are a JSON object, after a head that names the tool."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass

from quantserve.text.lark import Rules, literal
from quantserve.text.reader import Reader, Step
from quantserve.text.schema.json_rules import spell
from quantserve.text.schema.keywords import Schema
from quantserve.text.tools.calls import Calls
from quantserve.text.tools.format import Arguments, ToolFormat
from quantserve.text.tools.json_call import json_arguments
from quantserve.text.tools.loose_json import LooseJson


@dataclass(frozen=True, kw_only=True, eq=False)
class HeadedFormat(ToolFormat):
    before_name: str = ""
    after_name: str
    after_arguments: str = ""

    def write(self, name: str, arguments: Arguments) -> str:
        return self.before_name + name + self.after_name + spell(arguments) + self.after_arguments

    def grammar(self, rules: Rules, name: str, parameters: Schema) -> str:
        tail = self.after_arguments and literal(self.after_arguments)
        return rules.choice([self.head_rule(rules, name), json_arguments(rules, parameters), tail])

    def after_opener(self, rules: Rules, call: str, most: int | None) -> str:
        # The mark for another call and the one that ends them all begin alike. That much would be forced in ordinary
        # tokens, and the model could then write neither as its own.
        rules.may_force = False
        return super().after_opener(rules, call, most)

    def head_rule(self, rules: Rules, name: str) -> str:
        return literal(self.before_name + name + self.after_name)

    def read(self, reader: Reader, calls: Calls) -> Step[bool]:
        name = yield from self.read_head(reader, calls)
        if name is None:
            return False
        calls.begin_call(name)
        tail = self.after_arguments.strip()
        if (yield from reader.look_ahead(reader.accept_words("{"))):
            yield from LooseJson(reader, calls.add_arguments, [tail, *self.boundaries]).read()
        elif (yield from reader.look_ahead(self._ends_after(reader, tail))):
            calls.add_arguments("{}")
        yield from reader.accept_word(tail)
        return True

    @abstractmethod
    def read_head(self, reader: Reader, calls: Calls) -> Step[str | None]:
        """The tool's name, with everything passed up to its arguments."""

    def _ends_after(self, reader: Reader, tail: str) -> Step[bool]:
        yield from reader.accept_word(tail)
        if (yield from reader.accept_word(*self.boundaries)):
            return True
        return (yield from reader.is_over()) and not reader.is_cut
