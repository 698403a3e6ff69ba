"""Drives the real grammar and the real parser, as a model would."""

import json
import random

import numpy as np

from quantserve.errors import InvalidRequest
from quantserve.text.grammar import GrammarCompiler, answer_grammar
from quantserve.text.parser import AnswerParser, Thinking
from quantserve.text.stream import TextStream
from quantserve.text.tokenizer import load_tokenizer
from quantserve.text.tools import FORMATS, MARKUP
from quantserve.text.tools.search import Enforced
from tests.support.tokenizers import save_tokenizer

VOCABULARY = 400
PLACES = ["response_format", "qwen3_coder", "hermes", "llama3_json", "glm47", "gemma4"]  # each way to write a value
_CLOSING = [b'"', b"]", b"}", b"\n", b"<", b"/", b",", b"@", b":"]
_CLOSING_TAGS = ["\n</parameter>\n", "</function>", "</arg_value>\n", "</tool_call>", "</invoke>", '<|"|>']


def small_grammars(folder):
    save_tokenizer(folder)
    return Grammars(load_tokenizer(folder))


class Grammars:
    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self._compiler = GrammarCompiler(tokenizer, VOCABULARY, tokenizer.end_ids)
        self._by_bytes = {tokenizer.token_bytes(token): token for token in range(260)}

    def compile(self, thinking=Thinking.NO, schema=None, family="hermes", tools=None, **options):
        options = {"must_call": False, "one_call": False} | options
        grammar = answer_grammar(thinking, schema, FORMATS[family], tools or {}, **options)
        return self._compiler.compile(grammar, "response_format")

    def at(self, place, schema):
        """The grammar of an answer, or of a call's arguments."""
        if place == "response_format":
            return self.compile(schema=schema)
        return self.compile(family=place, tools={"f": schema}, must_call=True, one_call=True)

    def spell(self, text):
        return [self._by_bytes[bytes([byte])] for byte in text.encode()]

    def accepts(self, constraint, text):
        constraint = constraint.copy()
        try:
            for token in self.spell(text):
                constraint.advance(token)
        except InvalidRequest:
            return False
        return not self.tokenizer.end_ids.isdisjoint(allowed(constraint))

    def walk(self, constraint, seed, phrases=()):
        """The text of a random walk, or None if it did not end. It leans to closing what is open, and to `phrases`."""
        constraint = constraint.copy()
        chance = random.Random(seed)
        stream = TextStream(self.tokenizer, self.tokenizer.encode("a"), markup=MARKUP)
        closing = [*(self._by_bytes[raw] for raw in _CLOSING), *self.tokenizer.end_ids]
        text, planned = "", []
        for _ in range(1500):
            tokens = allowed(constraint)
            if not planned and chance.random() < 0.3:
                planned = self.spell(chance.choice([*phrases, *_CLOSING_TAGS]))
            if planned and planned[0] in tokens:
                token = planned.pop(0)
            else:
                planned = []
                closers = [token for token in closing if token in tokens]
                token = chance.choice(closers if closers and chance.random() < 0.25 else tokens)
            constraint.advance(token)
            if token in self.tokenizer.end_ids:
                return text + stream.finish()
            text += stream.push(token)
        return None


def allowed(constraint):
    bits = np.unpackbits(np.frombuffer(constraint.allowed(), np.uint8), bitorder="little")
    return np.flatnonzero(bits[:VOCABULARY]).tolist()


def write(place, value):
    if place == "response_format":
        return json.dumps(value, ensure_ascii=False)
    return FORMATS[place].render("f", value)


def read(place, schema, text, is_enforced=True):
    """The JSON that the client gets."""
    if place == "response_format":
        return text
    enforced = Enforced({"f": schema}) if is_enforced else None
    parsed = AnswerParser(Thinking.NO, FORMATS[place], {"f": schema}, enforced=enforced).push(text, last=True)
    assert (parsed.content, [call.name for call in parsed.calls]) == ("", ["f"]), text
    return parsed.calls[0].arguments


def holding(schema):
    """An object whose one property `x` has this schema."""
    definitions = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    return {"type": "object", "properties": {"x": schema}, "required": ["x"], **definitions}
