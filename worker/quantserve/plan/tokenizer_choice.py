"""Which tokenizer a model is served with: the one that --tokenizer names, a GGUF's own, or the folder's."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from quantserve.checkpoint import open_side_files, read_gguf_keys
from quantserve.checkpoint.files import LocalFiles
from quantserve.checkpoint.own_code import find_own_code
from quantserve.checkpoint.source import parse_source
from quantserve.errors import CheckpointError, Problem
from quantserve.plan.plan import Plan
from quantserve.text.gguf.keys import NAME_ANOTHER, TextKeys
from quantserve.text.gguf.tokenizer import find_difference, load_gguf_tokenizer, load_separate_tokenizer
from quantserve.text.tokenizer import Tokenizer, has_tokenizer, load_tokenizer


@dataclass(frozen=True, kw_only=True)
class TokenizerChoice:
    tokenizer: Tokenizer | None
    folder: Path  # where its files or its GGUF are
    template_folder: Path | None  # where chat templates are sought first
    gguf_templates: dict[str, str] = field(default_factory=dict)
    mismatch: Problem | None = None  # with the vocabulary of the model's GGUF


def choose_tokenizer(plan: Plan, *, refuse_own_code: bool = True) -> TokenizerChoice:
    options = plan.options
    name = options.tokenizer or options.model
    revision = options.tokenizer_revision
    if not options.tokenizer:
        revision = revision or plan.checkpoint.commit
    files = open_side_files(name, revision)
    model = model_keys(plan)
    own = _tokenizer_keys(plan, files, name, revision)
    if own is None and refuse_own_code:
        _check_is_plain(files)

    if own is not None:
        tokenizer = _own_or_beside(own, files)
    elif model is not None:
        tokenizer = load_separate_tokenizer(files.folder, model)
    else:
        tokenizer = load_tokenizer(files.folder)
    templates = next((keys.templates for keys in (own, model) if keys and keys.templates), {})
    # What lies beside a GGUF may be another model's, unless the GGUF has no tokenizer at all.
    trusts_folder = own is None or not (own.has_tokenizer or templates)
    return TokenizerChoice(
        tokenizer=tokenizer,
        folder=files.folder,
        template_folder=files.folder if trusts_folder else None,
        gguf_templates=templates,
        mismatch=_mismatch(tokenizer, name, model) if options.tokenizer else None,
    )


def model_keys(plan: Plan) -> TextKeys | None:
    """None unless the model is a GGUF."""
    keys = plan.checkpoint.gguf_keys
    return None if keys is None else TextKeys(plan.options.model, keys)


def _tokenizer_keys(plan: Plan, files: LocalFiles, name: str, revision: str | None) -> TextKeys | None:
    """None unless the tokenizer is to come from a GGUF."""
    if not plan.options.tokenizer:
        if plan.checkpoint.gguf_keys is None or not plan.options.tokenizer_revision:
            return model_keys(plan)
    elif parse_source(name).tag is None and has_tokenizer(files.folder):
        return None
    keys = read_gguf_keys(name, revision)
    return None if keys is None else TextKeys(name, keys)


def _own_or_beside(keys: TextKeys, files: LocalFiles) -> Tokenizer | None:
    """One folder may hold many models, so a tokenizer beside a GGUF only stands in for one that cannot be read."""
    try:
        if tokenizer := load_gguf_tokenizer(keys):
            return tokenizer
    except CheckpointError as error:
        if error.problems[0].code != "unsupported_tokenizer" or not has_tokenizer(files.folder):
            raise
    _check_is_plain(files)
    tokenizer = load_separate_tokenizer(files.folder, keys)
    if mismatch := _mismatch(tokenizer, str(files.folder), keys):
        raise CheckpointError([mismatch])
    return tokenizer


def _mismatch(tokenizer: Tokenizer | None, place: str, keys: TextKeys | None) -> Problem | None:
    if tokenizer is None or keys is None or not (difference := find_difference(tokenizer, keys)):
        return None
    return Problem("tokenizer_mismatch", f"The tokenizer in {place} is another model's: {difference}. {NAME_ANOTHER}")


def _check_is_plain(files: LocalFiles) -> None:
    """Raises if the tokenizer that is meant is not the one that we would read there."""
    if not has_tokenizer(files.folder):
        return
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
