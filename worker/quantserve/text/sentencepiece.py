"""The `tokenizer.model` of Llama 2 and Mistral, for checkpoints that have no tokenizer.json."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from quantserve.errors import CheckpointError

SPACE = "▁"

_CLASSES = (None, "LlamaTokenizer", "LlamaTokenizerFast")


def is_sentencepiece(path: Path) -> bool:
    """Its first byte opens the protobuf's list of pieces. tiktoken's file of the same name is text."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(1) == b"\n"


def convert_sentencepiece(path: Path, settings: Mapping[str, Any]) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """The tokenizer, and the tokens that the file gives roles such as `eos_token`."""
    from sentencepiece import sentencepiece_model_pb2  # slow, and few checkpoints need it

    model = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())
    if why := _unsupported(model, settings):
        message = f"{path} {why}, and there is no tokenizer.json beside it. Name a folder with one in --tokenizer."
        raise CheckpointError.of("unsupported_tokenizer", message)
    names = [piece.piece for piece in model.pieces]
    trainer = model.trainer_spec
    ids = {"unk_token": trainer.unk_id, "bos_token": trainer.bos_id, "eos_token": trainer.eos_id}
    roles = {role: names[index] for role, index in ids.items() if index >= 0}

    vocabulary = {name: index for index, name in enumerate(names)}
    scores = {piece.piece: piece.score for piece in model.pieces if piece.type == piece.NORMAL}
    tokenizer = piece_tokenizer(vocabulary, merges_by_score(scores), roles["unk_token"])
    has_space = settings.get("add_prefix_space")
    if has_space is None:
        has_space = model.normalizer_spec.add_dummy_prefix
    set_spacing(tokenizer, has_space=has_space, after_marks=bool(settings.get("legacy")))
    for piece in model.pieces:
        if piece.type in (piece.UNKNOWN, piece.CONTROL, piece.USER_DEFINED):
            is_special = piece.type != piece.USER_DEFINED
            tokenizer.add_tokens([tokenizers.AddedToken(piece.piece, normalized=False, special=is_special)])
    return tokenizer, roles


def add_ends(tokenizer: tokenizers.Tokenizer, settings: Mapping[str, Any], roles: Mapping[str, str]) -> None:
    """Llama and Mistral were trained with a BOS, so only a config that says so leaves it out."""
    wanted = {"bos_token": settings.get("add_bos_token") is not False, "eos_token": settings.get("add_eos_token")}
    ends = {role: tokenizer.token_to_id(roles[role]) for role in wanted if wanted[role] and role in roles}
    template = [part for part in ("bos_token", "$A", "eos_token") if part in ("$A", *ends)]
    tokenizer.post_processor = processors.TemplateProcessing(single=template, special_tokens=list(ends.items()))


def _unsupported(model: Any, settings: Mapping[str, Any]) -> str | None:
    if settings.get("tokenizer_class") not in _CLASSES:
        return f"belongs to a {settings['tokenizer_class']!s:.80}, which may cut text in its own way"
    if model.trainer_spec.model_type != model.trainer_spec.BPE:
        return "is a SentencePiece model of another type than BPE"
    if model.normalizer_spec.precompiled_charsmap or model.normalizer_spec.remove_extra_whitespaces:
        return "is a SentencePiece model that normalizes text"
    return None


def piece_tokenizer(
    vocabulary: dict[str, int], merges: list[tuple[str, str]], unknown: str | None
) -> tokenizers.Tokenizer:
    return tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))


def merges_by_score(scores: Mapping[str, float]) -> list[tuple[str, str]]:
    """SentencePiece joins whichever neighbours make the piece of the best score, so every halving is a merge."""
    return [
        (name[:cut], name[cut:])
        for name in sorted(scores, key=lambda name: (-scores[name], -len(name)))
        for cut in range(len(name) - 1, 0, -1)
        if name[:cut] in scores and name[cut:] in scores
    ]


def set_spacing(tokenizer: tokenizers.Tokenizer, *, has_space: bool, after_marks: bool) -> None:
    scheme = "always" if after_marks else "first"
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if has_space:
        steps.append(decoders.Strip(" ", 1, 0))
    else:
        scheme = "never"
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme=scheme, split=False)
    tokenizer.decoder = decoders.Sequence(steps)
