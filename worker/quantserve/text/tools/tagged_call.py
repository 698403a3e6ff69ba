"""Calls that have a pair of tags for each argument. Strings stand bare in them."""

from __future__ import annotations

from dataclasses import dataclass

from quantserve.text.lark import Rules, literal
from quantserve.text.reader import Reader, Step
from quantserve.text.schema.json_rules import spell
from quantserve.text.schema.keywords import Schema
from quantserve.text.tools.bare_rules import BareRules
from quantserve.text.tools.bare_values import BareValues
from quantserve.text.tools.calls import Calls
from quantserve.text.tools.format import Arguments, ToolFormat
from quantserve.text.tools.loose_json import LooseJson
from quantserve.text.tools.tag_reader import TagReader
from quantserve.text.tools.tags import Tags, words_of


@dataclass(frozen=True, kw_only=True, eq=False)
class TaggedFormat(ToolFormat):
    name_opener: str = ""
    name_closer: str = ""
    tags: Tags
    call_closer: str = ""

    def write(self, name: str, arguments: Arguments) -> str:
        tags = self.tags
        texts = {key: value if isinstance(value, str) else spell(value) for key, value in arguments.items()}
        written = (tags.key_opener + key + tags.after_key + text + tags.after_value for key, text in texts.items())
        return self._head(name) + "".join(written) + self._tail()

    def grammar(self, rules: Rules, name: str, parameters: Schema) -> str:
        arguments = BareRules(rules, parameters, self.tags).arguments()
        return rules.choice([literal(self._head(name)), arguments, self._tail() and literal(self._tail())])

    def read(self, reader: Reader, calls: Calls) -> Step[bool]:
        name = yield from self._read_head(reader, calls)
        if name is None:
            return False
        calls.begin_call(name)
        if (yield from reader.look_ahead(reader.accept_words("{"))):
            yield from LooseJson(reader, calls.add_arguments, [*self._closers(), *self.boundaries]).read()
        else:
            yield from self._read_arguments(reader, calls, BareValues(calls.tools[name]))
        yield from reader.accept_word(self.call_closer)
        return True

    def _head(self, name: str) -> str:
        return self.name_opener + name + self.name_closer + self.tags.line_break

    def _tail(self) -> str:
        return self.call_closer and self.call_closer + self.tags.line_break

    def _closers(self) -> list[str]:
        return [each for each in (self.call_closer, self.closer) if each]

    def _read_head(self, reader: Reader, calls: Calls) -> Step[str | None]:
        if not (yield from self._accept_name_opener(reader)):
            return None
        name = yield from calls.read_name(reader)
        if name is None or (self.name_closer and (yield from reader.accept_words(">"))):
            return name
        follows = yield from reader.look_ahead(reader.accept_word(self.tags.key_opener, "{", *self._closers()))
        return name if follows else None

    def _accept_name_opener(self, reader: Reader) -> Step[bool]:
        for opener in self.heads or [self.name_opener]:
            if (yield from reader.accept_words(*words_of(opener))):
                return True
        return False

    def _read_arguments(self, reader: Reader, calls: Calls, values: BareValues) -> Step[None]:
        """If they break off they stay unfinished, so that nobody takes them for whole."""
        openers = [self.opener, *self.heads]
        tags = TagReader(reader, self.tags, values, closers=self._closers(), openers=openers, is_exact=calls.is_exact)
        arguments = _Arguments(values, calls)
        while (key := (yield from tags.read_key())) is not None:
            if not (yield from arguments.read(tags, key)):
                return
        if (yield from tags.is_at_end_of_call()):
            arguments.close()


class _Arguments:
    """Passes a call's arguments on as JSON, each as soon as its type is sure."""

    def __init__(self, values: BareValues, calls: Calls) -> None:
        self._values = values
        self._calls = calls
        self._texts: list[tuple[str, str]] = []
        self._held: list[int] = []  # which of them wait for the end of the call
        self._separator = ""
        calls.add_arguments("{")

    def read(self, tags: TagReader, key: str) -> Step[bool]:
        kinds = self._values.kinds(key)
        is_held = self._values.depends_on_others(key)
        if not is_held:
            self._add_key(key)
        pieces: list[str] = []
        if kinds == {"string"}:
            is_whole = yield from self._stream_string(tags, pieces)
        else:
            is_whole = yield from tags.read_value(pieces.append, may_nest=not kinds.isdisjoint({"array", "object"}))
        if not is_whole:
            return False
        text = "".join(pieces)
        if is_held:
            self._held.append(len(self._texts))
        elif kinds != {"string"}:
            self._calls.add_arguments(self._values.as_json(key, text))
        self._texts.append((key, text))
        return True

    def close(self) -> None:
        if self._held:
            spelled = self._values.all_as_json(self._texts)
            for index in self._held:
                self._add_key(self._texts[index][0])
                self._calls.add_arguments(spelled[index])
        self._calls.add_arguments("}")

    def _add_key(self, key: str) -> None:
        self._calls.add_arguments(f"{self._separator}{spell(key)}: ")
        self._separator = ", "

    def _stream_string(self, tags: TagReader, pieces: list[str]) -> Step[bool]:
        def add(piece: str) -> None:
            pieces.append(piece)
            self._calls.add_arguments(spell(piece)[1:-1])

        self._calls.add_arguments('"')
        is_whole = yield from tags.read_value(add, may_nest=False)
        if is_whole:
            self._calls.add_arguments('"')
        return is_whole
