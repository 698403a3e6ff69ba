"""Checks that the model still knows language. They catch what the reference would get wrong in the same way."""

from __future__ import annotations

import math
from dataclasses import dataclass

from quantserve.engine.messages import Logprobs, Request, TokenEngine
from quantserve.errors import InvalidRequest
from quantserve.options import Check
from quantserve.replica.backend.choice import Choice
from quantserve.replica.backend.completion import Completion
from quantserve.replica.offline import run_completions, run_requests
from quantserve.replica.verification import texts
from quantserve.replica.verification.report import Finding
from quantserve.sampling import Sampling
from quantserve.text.template import ChatTemplate
from quantserve.text.tokenizer import Tokenizer

_LEAST_COPIED = 0.1
_SHORTEST_TEXT = 32
_CHAT_TOKENS = 48
_READ_ONLY = Sampling(max_tokens=0, prompt_logprobs=1)


@dataclass(frozen=True)
class Language:
    engine: TokenEngine
    tokenizer: Tokenizer
    template: ChatTemplate | None
    stop_token_ids: frozenset[int]
    adapter: str | None = None

    def english(self, name: str, limit: float) -> Finding:
        ids = self.tokenizer.encode(texts.ENGLISH)[: self.engine.max_model_len]
        if len(ids) < _SHORTEST_TEXT:
            return Finding(name, "skipped", f"It needs a context of {_SHORTEST_TEXT} tokens.")
        bits = -sum(entry.chosen for entry in self._score(ids)) / math.log(2)
        cost = bits / max(1, len(self.tokenizer.decode(ids[1:]).encode()))
        detail = f"It costs {cost:.2f} bits per byte"
        if cost <= limit:
            return Finding(name, "passed", f"{detail} (--max-bits-per-byte {limit:g}).", cost)
        remedy = "The weights are damaged or misread, or the tokenizer is another model's. If not, raise the limit."
        return Finding(name, "failed", f"{detail}, over --max-bits-per-byte {limit:g}. {remedy}", cost)

    def copying(self, name: str) -> Finding:
        lead_in = f"{texts.LIST_HEADING}{texts.RANDOM_WORDS}\n{texts.LIST_HEADING}"
        once, ids = self.tokenizer.encode(lead_in), self.tokenizer.encode(lead_in + texts.RANDOM_WORDS)
        if len(ids) > self.engine.max_model_len:
            return Finding(name, "skipped", f"It needs a context of {len(ids)} tokens.")
        guesses = [entry.top[0][0] for entry in self._score(ids)]
        hits = [guess == token for guess, token in zip(guesses, ids[1:], strict=True)][len(once) - 1 :]
        share = sum(hits) / len(hits)
        detail = f"Shown 48 random words twice, it predicts {share:.0%} of the second copy"
        if share >= _LEAST_COPIED:
            return Finding(name, "passed", f"{detail}.", share)
        cause = "Attention is broken, as when q and k rows are in another RoPE order. Convert the checkpoint again."
        return Finding(name, "failed", f"{detail}, under {_LEAST_COPIED:.0%}. {cause}", share)

    def chat_ends(self, name: str) -> Finding:
        if self.template is None:
            return Finding(name, "skipped", "There is no chat template.")
        try:
            answer = self._answer(self.template.encode(texts.CHAT, variables={"enable_thinking": False}), _CHAT_TOKENS)
        except InvalidRequest as error:
            return Finding(name, "warning", f"It could not run. {error}")
        if answer.finish_reason == "stop":
            return Finding(name, "passed", f"It ends by itself after {answer.token_count} tokens.")
        detail = f"A one-word answer went on for {answer.token_count} tokens. Check eos_token_id and the chat template."
        return Finding(name, "warning", detail)

    def own_check(self, name: str, check: Check) -> Finding:
        if check.prompt is not None:
            ids = self.tokenizer.encode(check.prompt)
        elif self.template is not None:
            ids = self.template.encode(check.messages)
        else:
            return Finding(name, "failed", "It has messages, but there is no chat template. Give it a prompt.")
        answer = self._answer(ids, check.maxTokens, until=check.contains)
        if answer.is_stopped():
            return Finding(name, "passed", f"The answer contains {check.contains!r}.")
        return Finding(name, "failed", f"The answer {answer.text!r:.200} does not contain {check.contains!r}.")

    def _answer(self, ids: list[int], max_tokens: int, until: str = "") -> Choice:
        sampling = Sampling(max_tokens=max_tokens, temperature=0, stop_token_ids=self.stop_token_ids)
        completion = Completion(prompt_ids=ids, sampling=sampling, stop=[until], adapter=self.adapter)
        (choice,) = run_completions(self.engine, self.tokenizer, [completion])
        return choice

    def _score(self, ids: list[int]) -> list[Logprobs]:
        (output,) = run_requests(self.engine, [Request(prompt=ids, sampling=_READ_ONLY, adapter=self.adapter)])
        return output.prompt_logprobs or []
