"""What `Engine.generate` and `Engine.chat` return."""

from __future__ import annotations

from dataclasses import dataclass

from quantserve.replica.backend.choice import Choice, spell_token


@dataclass(frozen=True, kw_only=True)
class ScoredToken:
    token_id: int
    token: str
    logprob: float  # the model's own, before penalties, masks and temperature
    top: tuple[ScoredToken, ...] = ()  # the likeliest tokens at this position


@dataclass(frozen=True, kw_only=True)
class CalledTool:
    id: str
    name: str
    arguments: str  # JSON, which is whole only if the finish reason is tool_calls


@dataclass(frozen=True, kw_only=True)
class Generation:
    text: str  # empty without a tokenizer
    token_ids: list[int]  # the token that ended it is included
    finish_reason: str  # stop, length or tool_calls
    reasoning: str
    tool_calls: list[CalledTool]
    logprobs: list[ScoredToken]  # empty unless they were asked for

    @classmethod
    def of(cls, choice: Choice) -> Generation:
        calls = [CalledTool(id=choice.call_id(call), name=call.name, arguments=call.arguments) for call in choice.calls]
        return cls(
            text=choice.text,
            token_ids=choice.token_ids,
            finish_reason=choice.finish_reason,
            reasoning=choice.reasoning,
            tool_calls=calls,
            logprobs=_scored_tokens(choice),
        )


def _scored_tokens(choice: Choice) -> list[ScoredToken]:
    def scored(token_id: int, logprob: float, top: tuple[ScoredToken, ...] = ()) -> ScoredToken:
        token, _ = spell_token(choice.tokenizer, token_id)
        return ScoredToken(token_id=token_id, token=token, logprob=logprob, top=top)

    tokens = []
    for score in choice.scores:
        if score.logprobs is not None:
            top = tuple(scored(token_id, logprob) for token_id, logprob in score.logprobs.top)
            tokens.append(scored(score.token_id, score.logprobs.chosen, top))
    return tokens
