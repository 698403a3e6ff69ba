"""Small tokenizers and chat templates of each family, written as transformers saves them."""

import json

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

CORPUS = [
    'The capital of France is Paris. {"name": "weather", "arguments": {"city": "Paris", "days": 12}}\n\n',
    "Hello there, how is the weather today? It is true, not false or null. héllo 日本語",
] * 4
END = "<|im_end|>"

_TURN = "<|im_start|>{{ message.role }}\n"
_TOOL_LIST = "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
_CONTENT = (
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ '<|image_pad|>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
)
_HERMES_CALL = (
    "{{ '\n' if message.content or not loop.first }}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n</tool_call>'
)
_CODER_CALL = (
    "{{ '\n' if message.content or not loop.first }}<tool_call>\n<function={{ call.function.name }}>\n"
    "{% for key, value in call.function.arguments | items %}<parameter={{ key }}>\n"
    "{{ value | tojson if value is mapping or value is sequence and value is not string else value | string }}"
    "\n</parameter>\n{% endfor %}</function>\n</tool_call>"
)
_LLAMA_CALL = '{"name": "{{ call.function.name }}", "parameters": {{ call.function.arguments | tojson }}}'
_BARE_VALUE = "{{ value if value is string else value | tojson }}"
_GLM_CALL = (
    "\n<tool_call>{{ call.function.name }}\n{% for key, value in call.function.arguments | items %}"
    "<arg_key>{{ key }}</arg_key>\n<arg_value>" + _BARE_VALUE + "</arg_value>\n{% endfor %}</tool_call>"
)
_MINIMAX_CALL = (
    "{{ '<minimax:tool_call>\n' if loop.first }}<invoke name=\"{{ call.function.name }}\">\n"
    '{% for key, value in call.function.arguments | items %}<parameter name="{{ key }}">'
    + _BARE_VALUE
    + "</parameter>\n{% endfor %}</invoke>\n{{ '</minimax:tool_call>' if loop.last }}"
)
_LISTED_CALL = "{{ 'OPENER[' if loop.first else ', ' }}{{ call.function | tojson }}{{ ']' if loop.last }}"
_NAMED_CALL = "[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}"


def _template(head="", call="", opening=""):
    calls = "{% for call in message.tool_calls or [] %}" + call + "{% endfor %}" if call else ""
    turns = "{% for message in messages %}" + _TURN + _CONTENT + calls + END + "\n{% endfor %}"
    return head + turns + "{% if add_generation_prompt %}<|im_start|>assistant\n" + opening + "{% endif %}"


TEMPLATES = {
    "plain": _template(),
    "hermes": _template(_TOOL_LIST, _HERMES_CALL, "{{ '<think>\n\n</think>\n\n' if enable_thinking is false }}"),
    "qwen3_coder": _template(_TOOL_LIST, _CODER_CALL, "<think>\n"),
    "llama3_json": _template("<|start_header_id|>" + _TOOL_LIST, _LLAMA_CALL),
    "glm45": _template(_TOOL_LIST, _GLM_CALL),
    "glm47": _template(_TOOL_LIST, _GLM_CALL.replace("\n", "")),
    "minimax_m2": _template(_TOOL_LIST, _MINIMAX_CALL, "<think>\n"),
    "mistral": _template(_TOOL_LIST, _LISTED_CALL.replace("OPENER", "[TOOL_CALLS] ")),
    "mistral_v11": _template(_TOOL_LIST, _NAMED_CALL),
    "granite": _template(_TOOL_LIST, _LISTED_CALL.replace("OPENER", "<|tool_call|>")),
}
TEMPLATED = [family for family in TEMPLATES if family != "plain"]  # the formats that have a template here


def save_tokenizer(folder, template=TEMPLATES["plain"], sentencepiece=False, more_special=()):
    """Write a tokenizer of under 400 tokens, and return how many it has."""
    special = ["<s>", "<|im_start|>", END, "<|image_pad|>"]
    inner = (_sentencepiece if sentencepiece else _byte_level)(special)
    inner.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"])
    inner.add_special_tokens(list(more_special))
    folder.mkdir(parents=True, exist_ok=True)
    inner.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": END}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": template}))
    return inner.get_vocab_size()


def _byte_level(special):
    inner = tokenizers.Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    settings = {"vocab_size": 340, "special_tokens": special, "initial_alphabet": alphabet, "show_progress": False}
    inner.train_from_iterator(CORPUS, trainers.BpeTrainer(**settings))
    return inner


def _sentencepiece(special):
    """Llama 2's kind: a marker for spaces, one put before the text, and bytes for what it has no piece for."""
    pieces = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdehilnorst", "▁t", "he", "▁the", "is"]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("i", "s")]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    inner = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    inner.add_special_tokens(special)
    inner.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    inner.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    inner.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return inner
