"""Text to token ids, and token ids to bytes."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from quantserve.checkpoint.files import TOKENIZER_FILES
from quantserve.errors import CheckpointError
from quantserve.text import meta
from quantserve.text.byte_level import unspell
from quantserve.text.merges import has_merges
from quantserve.text.tokenizer_files import find_roles, read_tokenizer_files

# Text in every answer, even where a tokenizer calls them special. The rest of `tools.MARKUP` is shown only to a parser.
ANSWER_MARKUP = frozenset({"<think>", "</think>", "<tool_call>", "</tool_call>"})
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_PROBE_CHARACTERS = 1 << 15


class Token(NamedTuple):
    id: int
    is_added: bool
    start: int  # in characters of the text
    end: int


class PairFrame(NamedTuple):
    """The special tokens around two texts."""

    before: list[int]
    between: list[int]
    after: list[int]
    second_type_at: int | None  # so many tokens after the first text, if the second has a type of its own


class Tokenizer:
    def __init__(
        self,
        inner: tokenizers.Tokenizer,
        roles: Mapping[str, str],
        stops: Sequence[str] = (),
        *,
        needs_bos: bool = False,
        unused: Set[int] = frozenset(),  # ids that have a name, but only pad the vocabulary
    ) -> None:
        # Quantizers save the truncation and padding of their calibration run.
        inner.no_truncation()
        inner.no_padding()
        self._inner = inner
        self._added = inner.get_added_tokens_decoder()
        self._unused = frozenset(unused)
        self._bytes: dict[int, bytes] = {}
        self._is_byte_level = inner.decoder is not None and inner.decoder.decode(["aĠaĊ"]).endswith("a a\n")
        self.roles = dict(roles)  # such as {"bos_token": "<s>"}
        self.added = {token.content: index for index, token in self._added.items()}
        self.special = {
            token.content: index
            for index, token in self._added.items()
            if token.special and token.content not in ANSWER_MARKUP
        }
        self.special_ids = frozenset(self.special.values())
        end_ids = (inner.token_to_id(token) for token in (roles.get("eos_token"), *stops) if token)
        self.end_ids = frozenset(index for index in end_ids if index is not None)
        self._needed_bos = inner.token_to_id(roles.get("bos_token", "")) if needs_bos else None

    @property
    def last_ordinary_id(self) -> int:
        """The highest id that is no added token's."""
        ids = reversed(range(self._inner.get_vocab_size(with_added_tokens=False)))
        return next((index for index in ids if index not in self._added and index not in self._unused), 0)

    def token_name(self, token: int) -> str | None:
        """As the vocabulary spells it."""
        return None if token in self._unused else self._inner.id_to_token(token)

    def token_id(self, name: str) -> int | None:
        return self._inner.token_to_id(name)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Unlike `encode`, the batch call lets other threads run.
        ids = self._inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return self._with_needed_bos(ids) if add_special_tokens else ids

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        """With no special token added."""
        return [encoding.ids for encoding in self._inner.encode_batch_fast(texts, add_special_tokens=False)]

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """What `encode` puts before a text, and after it."""
        ids = self.with_special_tokens([-1])
        return ids[: ids.index(-1)], ids[ids.index(-1) + 1 :]

    @cached_property
    def pair_frame(self) -> PairFrame:
        probe = self._inner.encode("a", "a")
        owners = probe.sequence_ids
        first, second = owners.index(0), owners.index(1)
        between, after = first + owners.count(0), second + owners.count(1)
        return PairFrame(
            before=probe.ids[:first],
            between=probe.ids[between:second],
            after=probe.ids[after:],
            second_type_at=probe.type_ids.index(1) - between if 1 in probe.type_ids[between:] else None,
        )

    def encode_with_spans(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids, with no special token added, and the characters that each came from."""
        [encoding] = self._inner.encode_batch([text], add_special_tokens=False)
        return encoding.ids, encoding.offsets

    def with_special_tokens(self, ids: list[int]) -> list[int]:
        """Put around `ids` what `encode` puts around a text."""
        probe = self._inner.encode("a")
        before, after = probe.special_tokens_mask.index(0), probe.special_tokens_mask[::-1].index(0)
        return self._with_needed_bos([*probe.ids[:before], *ids, *probe.ids[len(probe) - after :]])

    def encode_literally(self, text: str) -> list[int]:
        """Encode the middle of a text, in which the name of a special token is only text."""
        return self._literal.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def renaming_encoder(self, names: Mapping[str, str]) -> Callable[[str], Iterator[Token]]:
        """An encoder that knows some added tokens only by these other names. It shares the vocabulary."""
        renamed = tokenizers.Tokenizer(self._inner.model)
        renamed.normalizer = self._inner.normalizer
        renamed.pre_tokenizer = self._inner.pre_tokenizer
        added = dict(self._added)
        for name, alias in names.items():
            # Of its flags, only those stay that cannot keep the alias from being found.
            old = added[self.added[name]]
            added[self.added[name]] = tokenizers.AddedToken(
                alias, lstrip=old.lstrip, rstrip=old.rstrip, normalized=False
            )
        renamed.add_tokens(list(added.values()))
        true_ids = {renamed.token_to_id(token.content): index for index, token in added.items()}

        def encode(text: str) -> Iterator[Token]:
            [encoding] = renamed.encode_batch([text], add_special_tokens=False)
            for index, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
                yield Token(true_ids.get(index, index), index in true_ids, start, end)

        return encode

    def spell_out(self, token: int) -> list[int]:
        """The same text, one character to a token. What cannot be spelled, such as the unknown token, stays."""
        name = self._inner.id_to_token(token)
        if name is None or _BYTE_TOKEN.fullmatch(name) or name == self.roles.get("unk_token"):
            return [token]
        pieces = []
        for character in name:
            if self._inner.token_to_id(character) is None:
                pieces += [f"<0x{byte:02X}>" for byte in character.encode()]
            else:
                pieces.append(character)
        ids = [index for piece in pieces if (index := self._inner.token_to_id(piece)) is not None]
        return ids if len(ids) == len(pieces) else [token]

    def surely_exceeds(self, text: str, tokens: int) -> bool:
        """Encoding takes hundreds of times a text's memory. This finds a hopeless one by counting it in pieces."""
        return len(text) > max(tokens, _PROBE_CHARACTERS) and self.pieces_exceed(probe_pieces(text), tokens)

    def pieces_exceed(self, pieces: Iterable[str], tokens: int) -> bool:
        for piece in pieces:
            tokens -= len(self.encode(piece, False)) - 16  # a cut adds a few
            if tokens < 0:
                return True
        return False

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        kept = [token for token in ids if token not in self._unused]
        if skip_special_tokens:
            kept = [token for token in kept if token not in self.special_ids]
        return self._inner.decode(kept, skip_special_tokens=False)

    def token_bytes(self, token: int) -> bytes:
        """What a token adds in the middle of a text. Ids that only pad the model's vocabulary add nothing."""
        if token not in self._bytes:
            self._bytes[token] = self._find_bytes(token)
        return self._bytes[token]

    def opening_bytes(self, token: int) -> bytes:
        """What a token adds at the start of a text, where SentencePiece drops the space that it put there."""
        raw = self.token_bytes(token)
        alone = self.decode([token]).encode()
        return alone if raw.startswith(b" ") and alone.lstrip(b" ") == raw.lstrip(b" ") else raw

    def _with_needed_bos(self, ids: list[int]) -> list[int]:
        if self._needed_bos is None or ids[:1] == [self._needed_bos]:
            return ids
        return [self._needed_bos, *ids]

    def _find_bytes(self, token: int) -> bytes:
        name = self.token_name(token)
        if name is None:
            return b""
        if self._is_byte_level:
            return name.encode() if token in self._added else unspell(name)
        if byte := _BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(byte[1])
        once, twice = self.decode([token], False), self.decode([token, token], False)
        return twice[len(once) :].encode()

    @cached_property
    def _literal(self) -> tokenizers.Tokenizer:
        settings = json.loads(self._inner.to_str())
        for stage in ("normalizer", "pre_tokenizer"):
            settings[stage] = _without_prefix(settings[stage])
        copy = tokenizers.Tokenizer.from_str(json.dumps(settings))
        copy.encode_special_tokens = True
        return copy


def _without_prefix(stage: Any) -> Any:
    """A stage of a tokenizer that no longer puts a space before its text."""
    if isinstance(stage, list):
        return [kept for each in stage if (kept := _without_prefix(each))]
    if not isinstance(stage, dict):
        return stage
    if stage.get("type") == "Prepend":
        return None
    changed = {"prepend_scheme": "never", "add_prefix_space": False}
    return {key: changed.get(key, _without_prefix(value)) for key, value in stage.items()}


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in TOKENIZER_FILES) or has_merges(folder)


def load_tokenizer(folder: Path, defaults: Mapping[str, str] | None = None) -> Tokenizer | None:
    """`defaults` are for what its tokenizer_config.json does not say."""
    if not has_tokenizer(folder):
        return None
    with reading_tokenizer(str(folder)):
        if meta.is_meta_tokenizer(folder):
            roles = {"bos_token": meta.BOS, "eos_token": meta.EOS}
            return Tokenizer(meta.convert_ranks(folder / "tokenizer.model"), roles, meta.STOPS)
        return _read_tokenizer(folder, defaults or {})


@contextmanager
def reading_tokenizer(place: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:  # the library raises nothing narrower
        remedy = "Download it again, or name another with --tokenizer."
        message = f"The tokenizer in {place} cannot be read ({error!r:.300}). {remedy}"
        raise CheckpointError.of("invalid_tokenizer", message) from None


def _read_tokenizer(folder: Path, defaults: Mapping[str, str]) -> Tokenizer:
    inner, settings = read_tokenizer_files(folder)
    settings = {**defaults, **settings}
    roles = find_roles(settings)
    # Gemma writes nonsense without a BOS, which the tokenizer.json of Gemma 4's chat models leaves to the template.
    is_gemma = str(settings.get("tokenizer_class")).startswith("GemmaTokenizer")
    return Tokenizer(inner, roles, needs_bos=is_gemma)


def probe_pieces(text: str) -> Iterator[str]:
    return (text[start : start + _PROBE_CHARACTERS] for start in range(0, len(text), _PROBE_CHARACTERS))
