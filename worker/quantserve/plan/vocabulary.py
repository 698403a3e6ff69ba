"""Whether token ids mean what they should: the tokenizer's to the model, and a draft's to the target."""

from __future__ import annotations

import re
from pathlib import Path

from quantserve.checkpoint import open_side_files
from quantserve.checkpoint.files import LocalFiles
from quantserve.checkpoint.own_code import find_own_code
from quantserve.errors import CheckpointError, Problem
from quantserve.plan.plan import Plan
from quantserve.text.tokenizer import Tokenizer, has_tokenizer, load_tokenizer

_MARKER = re.compile(rb"<\S+>|\[\S+\]")  # tokenizers disagree on which of these to call special
_REMEDY = 'Choose a draft of the same family, or {"method": "ngram"}.'


def tokenizer_folder(plan: Plan) -> Path:
    """Raises if the tokenizer that is meant is not the one that we would read there."""
    files = _tokenizer_files(plan)
    if not has_tokenizer(files.folder):
        return files.folder
    settings = files.read_json("tokenizer_config.json") or {}
    if reference := find_own_code(files, settings, ["AutoTokenizer"]):
        raise CheckpointError.of(
            "custom_code",
            f"tokenizer_config.json: auto_map names {reference}, the tokenizer's own code, which is never run. "
            "Name another with --tokenizer. If tokenizer.json gives the same ids, that may be a copy without auto_map."
            f"{files.listing_note}",
        )
    if settings.get("fast_tokenizer_files"):
        raise CheckpointError.of(
            "unsupported_tokenizer",
            "tokenizer_config.json: fast_tokenizer_files lets another file stand in for tokenizer.json. "
            "Save the right one as tokenizer.json, and remove the key.",
        )
    return files.folder


def _tokenizer_files(plan: Plan) -> LocalFiles:
    if plan.options.tokenizer:
        return open_side_files(plan.options.tokenizer, plan.options.tokenizer_revision)
    return open_side_files(plan.options.model, plan.options.tokenizer_revision or plan.checkpoint.commit)


def check_draft_vocabulary(target: Plan, draft: Plan) -> None:
    """Add to the target's problems any difference but padding and the names of special tokens."""
    try:
        ours, theirs = (load_tokenizer(_tokenizer_files(plan).folder) for plan in (target, draft))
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
