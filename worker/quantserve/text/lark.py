"""The grammars that llguidance reads: rules over lexemes, which are regular expressions."""

from __future__ import annotations

import heapq
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from quantserve.text.schema.regexes import Regexes

ANY_TEXT = "/(?s:.*)/"
# For the tail of what is negated. llguidance sees at once that the opposite of this is empty. The opposite of ANY_TEXT
# is invalid UTF-8, and it would search for some among all the lengths that a maxLength allows.
ANY_BYTES = r"(~/[^\s\S]/)"

MAX_SYMBOLS = 200_000  # in all rules
MAX_CHARACTERS = 8 * 2**20  # in all lexemes
MAX_DEPTH = 5000  # llguidance follows rules by recursion, and the process dies if the stack runs out
STACK_BYTES = 2**26  # for that depth, with room to spare

# Where only one text can follow, llguidance holds the model to the tokenizer's own way of spelling it.
# For that it encodes all of the text at each step, so a grammar that may force a long one goes without.
NO_FORCING = '%llguidance {"no_forcing": true}'
_MAX_FORCED = 8192  # characters

Option = Sequence[str]  # symbols in a row: the names of rules and lexemes, and literals. "" stands for nothing.


class GrammarError(Exception):
    """Why a schema cannot be enforced, and the remedy. It follows a colon."""


class Rules:
    """Collects a grammar's rules, and names them."""

    def __init__(self, regexes: Regexes) -> None:
        self.regexes = regexes  # for all of the grammar's schemas, since tools repeat their formats and patterns
        self._options: dict[str, list[list[str]]] = {}  # of each rule
        self._lines: dict[str, str] = {}  # of each lexeme
        self._lengths: dict[str, int] = {}  # what each lexeme may force
        self._names: dict[object, str] = {}  # so that nothing is written twice
        self._values: list[str] = []
        self._symbols = 0
        self._characters = 0
        self.may_force = True

    def declare(self) -> str:
        """A rule for a whole value, which others can use before it is defined."""
        self._values.append(self._new_rule())
        return self._values[-1]

    def define(self, name: str, options: Sequence[Option]) -> None:
        self._options[name] = [[symbol for symbol in option if symbol] for option in options]
        self._symbols += sum(map(len, options))
        self._check_size()

    def choice(self, *options: Option) -> str:
        """One of these. With none, it matches nothing, and whatever needs it is left out of the grammar."""
        key = tuple(map(tuple, options))
        if len(key) == 1 and len(key[0]) == 1 and key[0][0]:
            return key[0][0]
        if key not in self._names:
            self._names[key] = self._new_rule()
            self.define(self._names[key], options)
        return self._names[key]

    def separated(self, item: str, separator: str, fewest: int, most: int | None) -> str:
        """From `fewest`, which is 1 or more, to `most` items."""
        more = self.choice([separator, item])
        optional = self._any_number(more) if most is None else self._at_most(more, most - fewest)
        return self.choice([item, self._exactly(more, fewest - 1), optional])

    def lexeme(self, body: str, forced: int = 1) -> str:
        """It must match something. `forced` is how many characters in a row it may leave no choice about."""
        return self._leaf("LEXEME", f": {body}", forced)

    def one_of(self, texts: Sequence[str]) -> str:
        return self.lexeme(either([literal(text) for text in texts]), max(map(len, texts)))

    def through(self, marker: str, text: str = ANY_TEXT) -> str:
        """Text up to and including the first `marker`. Where it ends, no longer lexeme is tried."""
        return self._leaf("lazy", f"[lazy]: {text} {literal(marker)}", len(marker))

    def subgrammar(self, body: str, forced: int = 1) -> str:
        return self._leaf("subgrammar", f": {body}", forced)

    def matching(self) -> set[str]:
        """The rules and lexemes that match some text."""
        return {*self._shortest(), *self._lines}

    def grammar(self, start: str) -> str:
        """Only what can be finished is in it, so that no answer runs into a dead end."""
        shortest = self._shortest()
        lines = [f"start: {start}"]
        lengths = [*(shortest.get(name, 0) for name in [start, *self._values]), *self._lengths.values()]
        if not self.may_force or max(lengths) > _MAX_FORCED:
            lines.insert(0, NO_FORCING)
        seen = set()
        pending = [(start, 0)]
        while pending:  # depth first, in llguidance's own order
            name, depth = pending.pop()
            if name in seen:
                continue
            seen.add(name)
            if depth > MAX_DEPTH:
                raise GrammarError(f"its values nest over {MAX_DEPTH:,} rules deep. Flatten it.")
            if name in self._lines:
                lines.append(self._lines[name])
            elif name in self._options:
                options = [option for option in self._options[name] if self._length(option, shortest) is not None]
                lines.append(f"{name}: " + " | ".join(" ".join(option) or '""' for option in options))
                pending += [(symbol, depth + 1) for option in reversed(options) for symbol in reversed(option)]
        return "\n".join(lines)

    def _new_rule(self) -> str:
        name = f"rule_{len(self._options)}"
        self._options[name] = []
        return name

    def _leaf(self, prefix: str, definition: str, forced: int) -> str:
        if definition not in self._names:
            name = self._names[definition] = f"{prefix}_{len(self._lines)}"
            self._lines[name] = name + definition
            self._lengths[name] = max(forced, 1)
            self._characters += len(definition)
            self._check_size()
        return self._names[definition]

    def _any_number(self, item: str) -> str:
        key = f"{item}*"
        if key not in self._names:
            name = self._names[key] = self._new_rule()
            self.define(name, [[], [name, item]])  # recursion on the right would slow each step as the list grows
        return self._names[key]

    def _exactly(self, item: str, count: int) -> str:
        if count == 0:
            return ""
        half = self._exactly(item, count // 2)
        return self.choice([half, half, item if count % 2 else ""])

    def _at_most(self, item: str, count: int) -> str:
        """Of logarithmic size, and with one way to match each count."""
        if count == 0:
            return ""
        key = f"{item}{{0,{count}}}"
        if key not in self._names:
            power = 2 ** (count.bit_length() - 1)
            fewer = [self._at_most(item, power - 1)]
            more = [self._exactly(item, power), self._at_most(item, count - power)]
            self._names[key] = self.choice(fewer, more)
        return self._names[key]

    def _shortest(self) -> dict[str, int]:
        """The length of each rule's shortest text, if it has one. Shortest first, as in Dijkstra's search."""
        shortest: dict[str, int] = {}
        users: dict[str, list[tuple[str, list[str], set[str]]]] = {name: [] for name in self._options}
        ready = []
        for name, options in self._options.items():
            for option in options:
                missing = {symbol for symbol in option if symbol in self._options}
                for symbol in missing:
                    users[symbol].append((name, option, missing))
                if not missing:
                    ready.append((self._length(option, shortest) or 0, name))
        heapq.heapify(ready)
        while ready:
            length, name = heapq.heappop(ready)
            if name in shortest:
                continue
            shortest[name] = length
            for user, option, missing in users[name]:
                missing.remove(name)
                if not missing:
                    heapq.heappush(ready, (self._length(option, shortest) or 0, user))
        return shortest

    def _length(self, option: Option, shortest: dict[str, int]) -> int | None:
        total = 0
        for symbol in option:
            if symbol in shortest:
                total += shortest[symbol]
            elif symbol in self._options:
                return None
            else:
                total += self._lengths.get(symbol, len(symbol) - len('""'))
        return total

    def _check_size(self) -> None:
        if self._symbols > MAX_SYMBOLS or self._characters > MAX_CHARACTERS:
            raise GrammarError(
                f"its grammar has over {MAX_SYMBOLS:,} symbols or {MAX_CHARACTERS:,} characters. "
                "Use fewer properties, options or tools, or drop minProperties and maxProperties."
            )


def literal(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise GrammarError("a name or a constant has half of a surrogate pair, which no answer can hold.") from None
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def either(lexemes: Sequence[str]) -> str:
    return f"({' | '.join(lexemes)})"


def all_of(lexemes: Sequence[str]) -> str:
    return f"({' & '.join(lexemes)})"


def without(text: str) -> str:
    """For `all_of`: whatever does not contain `text`."""
    return f"~({ANY_TEXT} {literal(text)} {ANY_BYTES})"


def failure(error: str) -> str:
    """What went wrong, without the grammar and the answer that llguidance quotes."""
    first, *rest = error.split("\n")
    causes = [line.removeprefix("error: ") for line in rest if line.startswith("error: ")]  # of a bad pattern
    if causes:
        return causes[0]
    return first.split("): ", 1)[-1].split("(in regex): ")[-1][:200]
