"""From texts to the token ids that an embedder or a reranker was trained on."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from quantserve.engine.messages import Pooling
from quantserve.errors import InvalidRequest
from quantserve.models.pooling.settings import PoolingSettings
from quantserve.replica.backend.completion import check_token_ids
from quantserve.replica.pooling.token_ids import TokenIdReader
from quantserve.text.input_tokenizer import InputTokenizer
from quantserve.text.template import ChatTemplate
from quantserve.text.tokenizer import Tokenizer

Input = str | Sequence[int]

_LONGEST_CUT = 1 << 18  # tokens of a text that is to be cut, unless the context is longer
_LONGEST_TEXT, _CHARACTERS_A_TOKEN = 1 << 21, 16
_GROUP_TEXTS, _GROUP_CHARACTERS = 256, 1 << 18  # encoded at once, which takes hundreds of times their memory


class Prompt(NamedTuple):
    ids: list[int]
    pooling: Pooling = Pooling()


@dataclass(frozen=True, kw_only=True)
class PoolingPrompts:
    """A prompt that is too long is refused, unless `keep` says how many of its tokens to keep; -1 for all that fit."""

    settings: PoolingSettings
    tokenizer: Tokenizer
    template: ChatTemplate | None  # of a decoder that reranks
    input_tokenizer: InputTokenizer | None
    max_length: int
    vocab_size: int
    has_token_types: bool

    def of_inputs(
        self,
        inputs: Sequence[Input],
        *,
        prompt_name: str | None = None,
        keep: int | None = None,
        side: str = "right",
        from_client: bool = False,
    ) -> Iterator[Prompt]:
        prefix = self._named_prompt(prompt_name)
        before, after = self.tokenizer.frame
        room = self._room(keep, len(before) + len(after))
        skipped = 0
        if prefix and not self.settings.pools_prompt:
            skipped = len(before) + len(self.tokenizer.encode(self._cased(prefix), False))
        reader = TokenIdReader(
            tokenizer=self.tokenizer, input_tokenizer=self.input_tokenizer, vocab_size=self.vocab_size
        )
        inputs = [
            each if isinstance(each, str) else reader.read(list(each), f"input[{index}]", may_be_foreign=from_client)
            for index, each in enumerate(inputs)
        ]
        texts = {f"input[{index}]": prefix + each for index, each in enumerate(inputs) if isinstance(each, str)}
        encoded = self._encode(texts, keep)
        for index, each in enumerate(inputs):
            param, is_text = f"input[{index}]", isinstance(each, str)
            if not is_text and prompt_name:
                raise InvalidRequest(f"A prompt goes only before text, and {param} is token ids.", "prompt_name")
            ids = next(encoded) if isinstance(each, str) else list(each)
            if len(ids) > room:
                self._check_may_cut(keep, param, len(before) + len(ids) + len(after))
                ids = ids[:room] if side == "right" else ids[-room:]
            ids = [*before, *ids, *after]
            first_pooled = skipped if is_text else 0
            if len(ids) <= first_pooled:
                raise InvalidRequest(f"{param} leaves no token to embed. Send some text.", param)
            check_token_ids(ids, self.vocab_size, param)
            yield Prompt(ids, Pooling(first_pooled=first_pooled))

    def of_pairs(
        self,
        query: str,
        documents: Sequence[str],
        *,
        instruction: str = "",
        keep: int | None = None,
        document_tokens: int | None = None,
    ) -> Iterator[Prompt]:
        if document_tokens and keep is None:
            keep = -1
        if self.template is None:
            if instruction:
                raise InvalidRequest("This reranker takes no instruction. Leave it out.", "instruction")
            query = self.settings.default_prompt + query
        instruction = instruction or self.settings.default_prompt
        self._check_hopeless(instruction, "instruction", None)
        texts = {"query": query} | {f"documents[{index}]": text for index, text in enumerate(documents)}
        encoded = map(self._as_typed, texts.values(), self._encode(texts, keep))
        query_ids = next(encoded)
        for index, (document, ids) in enumerate(zip(documents, encoded, strict=True)):
            param = f"documents[{index}]"
            if self.template is None:
                prompt = self._framed_pair(query_ids, ids[:document_tokens], keep, param)
            else:
                document = self._first_tokens(document, document_tokens) if document_tokens else document
                prompt = self._templated_pair(self._cased(query), self._cased(document), instruction, keep, param)
            check_token_ids(prompt.ids, self.vocab_size, param)
            yield prompt

    def _framed_pair(self, query: list[int], document: list[int], keep: int | None, param: str) -> Prompt:
        before, between, after, second_type_at = self.tokenizer.pair_frame
        frame = len(before) + len(between) + len(after)
        room = self._room(keep, frame)
        if len(query) + len(document) > room:
            self._check_may_cut(keep, param, frame + len(query) + len(document))
            in_query, in_document = share_room(len(query), len(document), room)
            query, document = query[:in_query], document[:in_document]
        second_text = None
        if self.has_token_types and second_type_at is not None:
            second_text = len(before) + len(query) + second_type_at
        return Prompt([*before, *query, *between, *document, *after], Pooling(second_text=second_text))

    def _templated_pair(self, query: str, document: str, instruction: str, keep: int | None, param: str) -> Prompt:
        """The texts are cut, and never the template: its last token gives the score."""
        assert self.template is not None
        opens_turn = self.settings.add_generation_prompt
        while True:
            ids = self.template.encode_pair(query, document, instruction, add_generation_prompt=opens_turn)
            excess = len(ids) - self._room(keep, 0)
            if excess <= 0:
                return Prompt(ids)
            self._check_may_cut(keep, param, len(ids))
            in_query, in_document = map(len, self.tokenizer.encode_all([query, document]))
            room = self._room(keep, max(len(ids) - in_query - in_document, 0))
            in_query, in_document = share_room(in_query, in_document, min(room, in_query + in_document - 1))
            query, document = self._first_tokens(query, in_query), self._first_tokens(document, in_document)

    def _first_tokens(self, text: str, count: int) -> str:
        _, spans = self.tokenizer.encode_with_spans(text)
        return text[: spans[count][0]] if count < len(spans) else text

    def _encode(self, texts: dict[str, str], keep: int | None) -> Iterator[list[int]]:
        """`texts` are by the parameter that an error names."""
        group: list[str] = []
        characters = 0
        for param, text in texts.items():
            self._check_hopeless(text, param, keep)
            group.append(self._cased(text))
            characters += len(text)
            if len(group) == _GROUP_TEXTS or characters > _GROUP_CHARACTERS:
                yield from self.tokenizer.encode_all(group)
                group, characters = [], 0
        yield from self.tokenizer.encode_all(group)

    def _as_typed(self, text: str, ids: list[int]) -> list[int]:
        """A document that spells out a separator must not end the pair."""
        marks = self.tokenizer.special_ids - {self.tokenizer.token_id(self.tokenizer.roles.get("unk_token", ""))}
        if self.template is not None or marks.isdisjoint(ids):
            return ids
        ids = self.tokenizer.encode_literally(self._cased(text))
        return [piece for token in ids for piece in (self.tokenizer.spell_out(token) if token in marks else [token])]

    def _cased(self, text: str) -> str:
        return text.lower() if self.settings.lower_case else text

    def _named_prompt(self, name: str | None) -> str:
        prompts = self.settings.prompts
        if name is None:
            return self.settings.default_prompt
        if name and name not in prompts:
            known = f"Choose from {', '.join(prompts):.400}." if prompts else "It has none, so leave it out."
            raise InvalidRequest(f"This model has no prompt named {name!r:.80}. {known}", "prompt_name")
        return prompts.get(name, "")

    def _room(self, keep: int | None, frame: int) -> int:
        """For text, beside so many tokens that are never cut."""
        limit = self.max_length if keep in (None, -1) else min(keep or 0, self.max_length)
        if limit <= frame:
            message = f"{limit} tokens leave no room for text beside the {frame} that go around it. Allow more."
            raise InvalidRequest(message, "truncate_prompt_tokens")
        return limit - frame

    def _check_hopeless(self, text: str, param: str, keep: int | None) -> None:
        most = self.max_length if keep is None else max(self.max_length, _LONGEST_CUT)
        check_text_length(text, param, self.max_length)
        if self.tokenizer.surely_exceeds(text, most):
            self._check_may_cut(keep, param, f"more than {most}")
            message = f"{param} has more than {most} tokens, which is too many even to cut. Split it."
            raise InvalidRequest(message, param, "context_length_exceeded")

    def _check_may_cut(self, keep: int | None, param: str, tokens: int | str) -> None:
        if keep is None:
            subject = f"With the query, {param}" if param.startswith("documents") else param
            raise InvalidRequest(
                f"{subject} has {tokens} tokens, but this model's maximum context length is {self.max_length}. "
                "Split the text, or set truncate_prompt_tokens to -1 to cut it.",
                param,
                "context_length_exceeded",
            )


def check_text_length(text: str, param: str, max_length: int) -> None:
    """A tokenizer may make one token, or none, of any run of spaces or letters, but encoding them takes memory."""
    if len(text) > (longest := max(_CHARACTERS_A_TOKEN * max_length, _LONGEST_TEXT)):
        message = f"{param} has more than {longest} characters, which is too many even to cut. Split it."
        raise InvalidRequest(message, param, "context_length_exceeded")


def share_room(first: int, second: int, room: int) -> tuple[int, int]:
    """How much of two texts stays. The longer is cut first, as in transformers."""
    shorter = min(first, second, room // 2)
    return (shorter, room - shorter) if first <= second else (room - shorter, shorter)
