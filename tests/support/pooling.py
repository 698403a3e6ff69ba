"""Tiny embedders and rerankers, with random weights, as transformers saves them."""

import json
import string

import tokenizers
import torch
import transformers as tf
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from tests.support.changed_specs import each, other, to
from tests.support.tokenizers import END, save_tokenizer

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 128}
ENCODERS = ["bert", "xlm-roberta"]
LONGEST = 48  # tokens that the encoders take
TEXTS = ["Paris", "The capital of France is Paris.", "how is the weather", "a b c d e f g h i j k l m n o p q r s t"]

# By the tiny model that has them: a function from each field's value to another.
FIELD_CHANGES = {
    "xlm-roberta": {
        **each("ModelSpec", "learned_positions pooler"),
        **each("LearnedPositionsSpec", "positions token_types norm"),
        "LearnedPositionsSpec.padding_id": to(None),
        **each("LayerNorm", "weight bias"),
        "LayerNorm.eps": to(0.5),
        "SublayerSpec.residual_norm": to(None),
        "AttentionSpec.two_way": to(False),
        "PoolerSpec.modes": to(("max",)),
        "PoolerSpec.dense": to(None),
        "PoolerSpec.score": other,
    },
    "qwen3": {"PoolerSpec.against": to(None)},
}
POOLING_FIELDS = [field for changes in FIELD_CHANGES.values() for field in changes]


def save_encoder(folder, kind="bert", auto=tf.AutoModel, **settings):
    is_bert = kind == "bert"
    start, pad, end, unknown = special = ["<s>", "<pad>", "</s>", "<unk>"]
    characters = string.ascii_letters + string.digits + string.punctuation
    vocabulary = [*special, *characters, *(f"##{each}" for each in characters), "the", "is", "of", "weather"]
    inner = tokenizers.Tokenizer(models.WordPiece({name: i for i, name in enumerate(vocabulary)}, unk_token=unknown))
    inner.normalizer = normalizers.NFKC()
    inner.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    inner.decoder = decoders.WordPiece()
    pair = "<s> $A </s> $B:1 </s>:1" if is_bert else "<s> $A </s> </s> $B </s>"
    inner.post_processor = processors.TemplateProcessing("<s> $A </s>", pair, [(start, 0), (end, 2)])
    tf.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        cls_token=start,
        pad_token=pad,
        sep_token=end,
        unk_token=unknown,
        model_max_length=LONGEST,
        model_input_names=["input_ids", "token_type_ids", "attention_mask"],
    ).save_pretrained(folder)
    own = {"max_position_embeddings": 64} if is_bert else {"max_position_embeddings": LONGEST + 2, "type_vocab_size": 1}
    return _save(folder, auto, kind, vocab_size=len(vocabulary), pad_token_id=1, **own | settings)


def save_cross_encoder(folder, kind="bert", **settings):
    return save_encoder(folder, kind, tf.AutoModelForSequenceClassification, **{"num_labels": 1} | settings)


def save_decoder(folder, auto=tf.AutoModelForCausalLM, *, ends_texts=False, **settings):
    """A Qwen3. Its embedders' tokenizers end each text with a special token."""
    save_tokenizer(folder)
    inner = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    inner.add_tokens(["yes", "no"])
    if ends_texts:
        inner.post_processor = processors.TemplateProcessing(f"$A {END}", None, [(END, inner.token_to_id(END))])
    inner.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", pad_token="<s>")
    if ends_texts:
        edit_json(folder / "tokenizer_config.json", chat_template=None)
    own = {"num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 512, "pad_token_id": 0}
    return _save(folder, auto, "qwen3", vocab_size=inner.get_vocab_size(), **own | settings)


def _save(folder, auto, kind, **settings):
    torch.manual_seed(0)
    model = auto.from_config(tf.AutoConfig.for_model(kind, **SIZES, **settings)).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():  # as initialized, biases and norms would do nothing
            parameter.normal_(float("orm.weight" in name), 0.15)
    model.save_pretrained(folder)
    return folder


def add_modules(folder, *names, pooling=None, transformer=None, **model):
    """The files of sentence-transformers, as the releases that most checkpoints come from wrote them."""
    modules = [
        {"idx": i, "name": str(i), "path": f"{i}_{name}" if i else "", "type": f"sentence_transformers.models.{name}"}
        for i, name in enumerate(["Transformer", *names])
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    flags = {"word_embedding_dimension": SIZES["hidden_size"], "pooling_mode_mean_tokens": not pooling}
    edit_json(folder / "1_Pooling/config.json", **flags | (pooling or {}))
    edit_json(folder / "sentence_bert_config.json", **transformer or {})
    edit_json(folder / "config_sentence_transformers.json", **model)
    return folder


def edit_json(path, **changes):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))
