"""From a request's allowed_token_ids, bad_words, min_tokens and thinking_token_budget to the engine's TokenRules."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from quantserve.engine.token_rules import ThinkingBudget, TokenRules, token_set
from quantserve.errors import InvalidRequest
from quantserve.replica.backend.completion import Completion, check_token_ids
from quantserve.replica.backend.prompts import Prompts
from quantserve.text.parser import Thinking
from quantserve.text.tokenizer import Tokenizer
from quantserve_proto import inference_pb2 as pb

_MAX_WORD_TOKENS = 64


def token_rules(
    request: pb.GenerateRequest, completion: Completion, prompts: Prompts, vocab_size: int
) -> TokenRules | None:
    """None if there is no rule, since following one costs time at every token."""
    budget = _budget(request, completion, prompts)
    ends = [token for token in completion.sampling.stop_token_ids if token < vocab_size]
    if not (request.allowed_token_ids or request.bad_words or (request.min_tokens and ends) or budget):
        return None
    allowed = (1 << vocab_size) - 1
    if tokens := list(request.allowed_token_ids):
        check_token_ids(tokens, vocab_size, "allowed_token_ids")
        allowed = token_set(tokens)
    banned_after = _banned_after(request.bad_words, prompts.need_tokenizer("bad_words")) if request.bad_words else {}
    allowed &= ~token_set(banned_after.pop((), ()))
    if not allowed:
        raise InvalidRequest("bad_words bans every token in allowed_token_ids. Loosen one of them.", "bad_words")
    return TokenRules(
        allowed=allowed, banned_after=banned_after, min_tokens=request.min_tokens, ends=token_set(ends), budget=budget
    )


def _banned_after(words: Iterable[str], tokenizer: Tokenizer) -> dict[tuple[int, ...], set[int]]:
    """As in vLLM, a word is banned as the tokenizer spells it, with a space before it and without."""
    banned: defaultdict[tuple[int, ...], set[int]] = defaultdict(set)
    for word in words:
        bare = word.lstrip()
        texts = (bare, f" {bare}") if bare else (word,)
        spellings = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
        spellings.append(tokenizer.encode_literally(texts[0]))  # SentencePiece puts a space before the others
        for ids in spellings:
            if not 1 <= len(ids) <= _MAX_WORD_TOKENS:
                raise InvalidRequest(f"Each of bad_words must have from 1 to {_MAX_WORD_TOKENS} tokens.", "bad_words")
            banned[tuple(ids[:-1])].add(ids[-1])
    return dict(banned)


def _budget(request: pb.GenerateRequest, completion: Completion, prompts: Prompts) -> ThinkingBudget | None:
    if request.reasoning_effort == "none":  # for a template that has no switch for it
        param, tokens = "reasoning_effort", 0
    elif request.HasField("thinking_token_budget"):
        param, tokens = "thinking_token_budget", request.thinking_token_budget
    else:
        return None
    # A thought that no parser reads is still cut short, unless a grammar leaves no room for one.
    thinking = completion.thinking if completion.grammar else prompts.thinking(request, completion.prompt_ids)
    if thinking is Thinking.NO or tokens >= completion.sampling.max_tokens:
        return None
    tokenizer, marks = prompts.need_tokenizer(param), completion.thought_format
    opener, closer = _opener_ids(tokenizer, marks.openers[0]), tokenizer.added.get(marks.closers[0])
    is_open = thinking is Thinking.ALREADY
    if closer is not None and (is_open or opener):
        return ThinkingBudget(tokens=tokens, opener=() if is_open else opener, closer=closer)
    if param == "reasoning_effort" and not is_open:  # such a model thinks only when its template tells it to
        return None
    message = f"This model's reasoning has no tokens to mark it, so {param} cannot cut it short. Leave it out."
    raise InvalidRequest(message, param, "unsupported_parameter")


def _opener_ids(tokenizer: Tokenizer, opener: str) -> tuple[int, ...]:
    """Empty unless it begins with a token of its own. The words of a channel's name may follow that."""
    if opener in tokenizer.added:
        return (tokenizer.added[opener],)
    ids = tokenizer.encode(opener, add_special_tokens=False)
    return tuple(ids) if ids[0] in tokenizer.added.values() else ()
