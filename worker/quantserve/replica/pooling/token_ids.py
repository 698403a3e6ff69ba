"""Whose token ids a client sent. Nothing in a request says, and another tokenizer's would give a meaningless vector."""

from __future__ import annotations

from dataclasses import dataclass

from quantserve.errors import InvalidRequest
from quantserve.replica.backend.completion import check_token_ids
from quantserve.text.input_tokenizer import InputTokenizer
from quantserve.text.tokenizer import Tokenizer

# Of OpenAI's cl100k_base, whose ids LangChain sends. It begins with ASCII's punctuation, digits and letters.
_OPENAI_TOKENS = 100_256
_OPENAI_CHARACTERS = 94
_IF_LANGCHAINS = "If they are LangChain's, give it check_embedding_ctx_length=False, or serve with --input-tokenizer."


@dataclass(frozen=True, kw_only=True)
class TokenIdReader:
    tokenizer: Tokenizer
    input_tokenizer: InputTokenizer | None
    vocab_size: int

    def read(self, ids: list[int], param: str, *, may_be_foreign: bool) -> str | list[int]:
        """The text that they stand for; or if they are the model's own, those between its special tokens."""
        before, after = self.tokenizer.frame
        inner = ids[len(before) : len(ids) - len(after)]
        fits = ids == [*before, *inner, *after] and all(0 <= token < self.vocab_size for token in ids)
        is_surely_own = fits and self._frame_proves(ids, inner)
        looks_own = is_surely_own or (fits and before and after)
        theirs = self.input_tokenizer
        if theirs and (not looks_own or theirs.frame == self.tokenizer.frame):
            check_token_ids(ids, theirs.size, param)
            return theirs.decode(ids)
        if is_surely_own or (fits and not may_be_foreign):
            return inner
        if fits:
            cause = f"The token ids in {param} may be this model's or another tokenizer's"
            remedy = "If they are the model's, send text, or name the model as --input-tokenizer."
        else:
            frame = " ".join(map(str, [*before, "...", *after]))
            cause = f"The token ids in {param} are not this model's, which are below {self.vocab_size} and read {frame}"
            remedy = "Otherwise send text, or the ids that /tokenize gives."
        raise InvalidRequest(f"{cause}. {_IF_LANGCHAINS} {remedy}", param)

    def _frame_proves(self, ids: list[int], inner: list[int]) -> bool:
        before, after = self.tokenizer.frame
        highest = max([*before, *after], default=0)
        if highest >= _OPENAI_TOKENS:
            return True
        if not (before and after):  # Llama 2's first token is OpenAI's quotation mark
            return False
        if highest >= _OPENAI_CHARACTERS or not self.tokenizer.special_ids.isdisjoint(inner):
            return True
        # XLM-RoBERTa's are OpenAI's ! and #, so the rest must be as this tokenizer would cut it too.
        return self.tokenizer.encode(self.tokenizer.decode(inner)) == ids
