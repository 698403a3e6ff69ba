"""Whether a draft's token ids mean what the target's do."""

from __future__ import annotations

import re

from quantserve.errors import CheckpointError, Problem
from quantserve.plan.plan import Plan
from quantserve.plan.tokenizer_choice import choose_tokenizer
from quantserve.text.tokenizer import Tokenizer

_MARKER = re.compile(rb"<\S+>|\[\S+\]")  # tokenizers disagree on which of these to call special
_REMEDY = 'Choose a draft of the same family, or {"method": "ngram"}.'


def check_draft_vocabulary(target: Plan, draft: Plan) -> None:
    """Add to the target's problems any difference but padding and the names of special tokens."""
    try:
        ours, theirs = (choose_tokenizer(plan, refuse_own_code=False).tokenizer for plan in (target, draft))
    except CheckpointError as error:
        target.problems += error.problems
        return
    if ours is None or theirs is None:
        _check_sizes(target, draft)
        return
    for token in range(max(target.vocab_size, draft.vocab_size)):
        wanted, found = _text(ours, token, target.vocab_size), _text(theirs, token, draft.vocab_size)
        if wanted != found:
            _refuse(target, draft, f"token {token} is {_show(found)} there and {_show(wanted)} in the target")
            return


def _check_sizes(target: Plan, draft: Plan) -> None:
    sizes = f"it has {draft.vocab_size} tokens and the target {target.vocab_size}"
    if abs(target.vocab_size - draft.vocab_size) >= max(128, target.vocab_size // 50):  # more than padding explains
        _refuse(target, draft, sizes)
    else:
        message = f"Without both tokenizers the draft's vocabulary cannot be compared with the target's: {sizes}."
        target.warnings.append(Problem("draft_vocabulary_unchecked", message))


def _refuse(target: Plan, draft: Plan, difference: str) -> None:
    message = f"The draft model {draft.options.model} has another vocabulary: {difference}. {_REMEDY}"
    target.problems.append(Problem("draft_vocabulary", message))


def _text(tokenizer: Tokenizer, token: int, vocab_size: int) -> bytes:
    if token >= vocab_size or token in tokenizer.special_ids:
        return b""
    text = tokenizer.token_bytes(token)
    return b"" if _MARKER.fullmatch(text) else text


def _show(text: bytes) -> str:
    return repr(text.decode(errors="backslashreplace")) if text else "no ordinary token"
