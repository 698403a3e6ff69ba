"""Kimi's tiktoken.model and Mistral's tekken.json, against tiktoken and transformers."""

import base64
import json
import random
from itertools import product

import pytest
import tiktoken
import transformers
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.integrations.mistral.tokenizer import MistralConverter

from quantserve.errors import CheckpointError
from quantserve.text.template import ChatTemplate, load_chat_template
from quantserve.text.tokenizer import load_tokenizer
from quantserve.text.tools import choose_format, mistral
from tests.support.published import PUBLISHED, template

WORDS = "The camelCase HTTPServer I'LL it's 12345 a/b }/ 中文 日本語のText 々 É e\u0301 Привет 🦊 。"
PARTS = [*WORDS.split(), " ", "  ", "\n"]
TEXTS = ["".join(random.Random(seed).choices(PARTS, k=12)) for seed in range(200)]

KIMI_WORDS = (
    r"[\p{Han}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
KIMI_SPECIAL = {"[BOS]": 0, "[EOS]": 1, "<|im_end|>": 2, "<|im_user|>": 3, "<think>": 22, "[UNK]": 254, "[PAD]": 255}
KIMI_TOOLS = (
    "{# <tool_call>, so that it is taken to show tools #}"
    "{% if tools %}tool_declare{{ tools_ts_str or tools | tojson }}<|im_end|>{% endif %}"
    "{% for message in messages %}<|im_user|>{{ message.content }}<|im_end|>{% endfor %}<think>"
)
HI = [{"role": "user", "content": "Hi"}]


def telling_tokens():
    """Any two bytes of the texts may merge, so a word that is cut in another place gives other ids."""
    pairs = [bytes(pair) for pair in product(sorted(set("".join(PARTS).encode())), repeat=2)]
    random.Random(0).shuffle(pairs)
    return [bytes([byte]) for byte in range(256)] + pairs


TOKENS = telling_tokens()
RANKS = {token: rank for rank, token in enumerate(TOKENS)}


def save_ranks(path, tokens=TOKENS):
    path.write_text("".join(f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens)))


def save_kimi(folder, **changes):
    save_ranks(folder / "tiktoken.model")
    added = {len(TOKENS) + offset: {"content": name, "special": True} for name, offset in KIMI_SPECIAL.items()}
    config = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added}
    config |= {"bos_token": "[BOS]", "eos_token": "[EOS]", "unk_token": "[UNK]", "pad_token": "[PAD]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | changes))
    return folder


@pytest.fixture(scope="module")
def kimi(tmp_path_factory):
    folder = save_kimi(tmp_path_factory.mktemp("kimi"))
    (folder / "tokenizer.json").write_text("A converter's, which Kimi's code does not read")
    return load_tokenizer(folder)


def test_kimis_ranks_encode_as_tiktoken_does(kimi):
    special = {name: len(TOKENS) + offset for name, offset in KIMI_SPECIAL.items()}
    reference = tiktoken.Encoding("kimi", pat_str=KIMI_WORDS, mergeable_ranks=RANKS, special_tokens=special)
    for text in [*TEXTS, "<|im_user|>Hi <think>[PAD]"]:
        ids = kimi.encode(text)
        assert ids == reference.encode(text, allowed_special="all")
        assert b"".join(map(kimi.token_bytes, ids)) == text.encode()
    assert kimi.end_ids == {special["[EOS]"]}


@pytest.mark.parametrize(
    ("changes", "tokens", "words"),
    [
        ({"tokenizer_class": "OtherTokenizer"}, TOKENS, "--tokenizer"),
        ({"added_tokens_decoder": {}}, TOKENS, "must name special tokens"),
        ({}, TOKENS[:1000], "damaged"),
        ({}, [], "not a list of tokens"),
    ],
)
def test_ranks_whose_meaning_is_unsure_are_refused(tmp_path, changes, tokens, words):
    save_ranks(save_kimi(tmp_path, **changes) / "tiktoken.model", tokens)
    with pytest.raises(CheckpointError, match=words):
        load_tokenizer(tmp_path)


def kimis_prompt(kimi, parameters):
    tool = {
        "type": "function",
        "function": {"name": "plan", "description": "Plans.\n\nTwice.", "parameters": parameters},
    }
    ids = ChatTemplate(kimi, KIMI_TOOLS).encode(HI, tools=[tool], tool_call_parser="auto")
    return ids, kimi.decode(ids, skip_special_tokens=False)


TRIP = {
    "type": "object",
    "required": ["stops"],
    "additionalProperties": False,
    "properties": {
        "unit": {"type": "string", "enum": ["km", "mi"], "default": "km"},
        "stops": {"type": "array", "minItems": 1, "items": {"$ref": "#/$defs/Stop", "description": "In order"}},
        "back": {"anyOf": [{"$ref": "#"}, {"type": "null"}]},
    },
    "$defs": {"Stop": {"type": "object", "properties": {"days": {"type": "integer", "minimum": 1, "maximum": 9}}}},
}
# What Kimi K2.5's tool_declaration_ts.py makes of it.
TRIP_DECLARED = """# Tools

## functions
namespace functions {
interface parameters {
  back?: parameters | null,
  // minItems: 1
  stops: Array<
    // In order
    Stop
  >,
  // Default: "km"
  unit?: "km" | "mi"
}
interface Stop {
  // maximum: 9, minimum: 1
  days?: number
}
// Plans.

// Twice.
type plan = (_: parameters) => any;
}
"""


def test_kimis_tools_are_declared_in_typescript(kimi):
    assert TRIP_DECLARED in kimis_prompt(kimi, TRIP)[1]


def test_a_schema_with_no_typescript_form_is_shown_as_sorted_json(kimi):
    parameters = {"type": "object", "properties": {"a": {"oneOf": [{"type": "string"}]}}}
    assert json.dumps(parameters, sort_keys=True) in kimis_prompt(kimi, parameters)[1]


def test_a_types_name_in_brackets_makes_no_mark(kimi):
    array = {"type": "array", "items": {"$ref": "#/$defs/think"}}
    ids, text = kimis_prompt(kimi, {"properties": {"a": array}, "$defs": {"think": {"type": "object"}}})
    assert "Array<think>" in text and ids.count(kimi.added["<think>"]) == 1


@pytest.fixture(scope="module")
def published_tekken():
    return json.loads((PUBLISHED / "mistral_common/data/tekken_240911.json").read_bytes())


def test_mistrals_published_tekken_encodes_as_tiktoken_does(tmp_path, published_tekken):
    (tmp_path / "tekken.json").symlink_to(PUBLISHED / "mistral_common/data/tekken_240911.json")
    ranks = {base64.b64decode(entry["token_bytes"]): entry["rank"] for entry in published_tekken["vocab"][:130072]}
    pattern = published_tekken["config"]["pattern"]
    reference = tiktoken.Encoding("tekken", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    tokenizer = load_tokenizer(tmp_path)
    for text in TEXTS:
        ids = tokenizer.encode(text)
        assert ids == [1, *(rank + 1000 for rank in reference.encode(text))]
        assert tokenizer.decode(ids) == text
    assert (tokenizer.last_ordinary_id, tokenizer.end_ids) == (131071, {2})
    assert tokenizer.encode("[INST][/INST][TOOL_CALLS][TOOL_CONTENT]<SPECIAL_999>", False) == [3, 4, 9, 19, 999]


def save_tekken(folder, published, version, more_special=()):
    names = "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS]"
    names += " [TOOL_CALLS] <pad> [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT] [ARGS] [CALL_ID]"
    special = [*names.split(), *more_special]
    saved = {
        "config": published["config"] | {"version": version, "default_vocab_size": 1000 + len(TOKENS)},
        "vocab": [{"rank": rank, "token_bytes": base64.b64encode(token).decode()} for token, rank in RANKS.items()],
        "special_tokens": [{"rank": rank, "token_str": name, "is_control": True} for rank, name in enumerate(special)],
    }
    (folder / "tekken.json").write_text(json.dumps(saved))
    return folder


def test_a_converted_tekken_gets_its_own_pattern_back(tmp_path, published_tekken):
    converter = MistralConverter(str(save_tekken(tmp_path, published_tekken, "v7") / "tekken.json"))
    right, ours = converter.converted(), load_tokenizer(tmp_path)
    converter.pattern = TikTokenConverter().pattern
    wrong = converter.converted()
    wrong.save(str(tmp_path / "tokenizer.json"))
    mended = load_tokenizer(tmp_path)
    text = f"[INST]{''.join(TEXTS)}[ARGS]"
    assert mended.encode(text, False) == ours.encode(text, False) == right.encode(text).ids != wrong.encode(text).ids


TOOL = {"type": "function", "function": {"name": "f", "description": "é", "parameters": {"type": "object"}}}
CALLS = [{"id": f"call0000{n}", "type": "function", "function": {"name": "f", "arguments": {"a": n}}} for n in (1, 2)]
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "One"},
    {"role": "assistant", "content": "Wait.", "tool_calls": CALLS},
    {"role": "tool", "content": "x", "tool_call_id": "call00001"},
    {"role": "tool", "content": "y", "tool_call_id": "call00002"},
    {"role": "assistant", "content": "Done."},
    {"role": "user", "content": "Two"},
    {"role": "user", "content": "Three"},
]
# As mistral-common 1.13.1 writes the calls of CHAT.
CALLS_WRITTEN = {
    "v7": '[TOOL_CALLS][{"name": "f", "arguments": {"a": 1}, "id": "call00001"}, '
    '{"name": "f", "arguments": {"a": 2}, "id": "call00002"}]',
    "v11": '[TOOL_CALLS]f[CALL_ID]call00001[ARGS]{"a": 1}[TOOL_CALLS]f[CALL_ID]call00002[ARGS]{"a": 2}',
}


@pytest.mark.parametrize(("version", "calls"), [("v7", mistral.LISTED_CALLS), ("v11", mistral.NAMED_CALLS)])
def test_a_tekken_without_a_template_has_its_versions_chat_format(tmp_path, published_tekken, version, calls):
    tokenizer = load_tokenizer(save_tekken(tmp_path, published_tekken, version))
    ours = load_chat_template(tmp_path, tokenizer)
    assert tokenizer.decode(ours.encode(CHAT, tools=[TOOL]), skip_special_tokens=False) == (
        f"<s>[SYSTEM_PROMPT]Be brief.[/SYSTEM_PROMPT][INST]One[/INST]Wait.{CALLS_WRITTEN[version]}</s>"
        "[TOOL_RESULTS]call00001[TOOL_CONTENT]x[/TOOL_RESULTS][TOOL_RESULTS]call00002[TOOL_CONTENT]y[/TOOL_RESULTS]"
        f"Done.</s>[AVAILABLE_TOOLS]{json.dumps([TOOL], ensure_ascii=False)}[/AVAILABLE_TOOLS][INST]Two\n\nThree[/INST]"
    )
    assert choose_format("auto", ours.source) == (calls, True)


def test_version_13_is_mistrals_later_template_without_its_settings(tmp_path, published_tekken):
    tokenizer = load_tokenizer(save_tekken(tmp_path, published_tekken, "v13", ["[THINK]", "[/THINK]"]))
    chat = [*CHAT[:5], CHAT[5] | {"reasoning_content": "Hm."}, *CHAT[6:]]
    [later], _ = transformers.utils.chat_template_utils.render_jinja_template(
        [chat], tools=[TOOL], chat_template=template("mistral_medium_3_5"), **tokenizer.roles
    )
    expected = later.replace('[MODEL_SETTINGS]{"reasoning_effort": "none"}[/MODEL_SETTINGS]', "")
    assert load_chat_template(tmp_path, tokenizer).encode(chat, tools=[TOOL]) == tokenizer.encode(expected, False)


@pytest.mark.parametrize(
    "changes", [{"default_vocab_size": 10**6}, {"default_num_special_tokens": 0}, {"pattern": "("}]
)
def test_a_damaged_tekken_names_the_remedy(tmp_path, published_tekken, changes):
    saved = json.loads((save_tekken(tmp_path, published_tekken, "v13") / "tekken.json").read_text())
    saved["config"] |= changes
    (tmp_path / "tekken.json").write_text(json.dumps(saved))
    with pytest.raises(CheckpointError, match="--tokenizer"):
        load_tokenizer(tmp_path)
