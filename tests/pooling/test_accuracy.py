"""Embedders and rerankers against sentence-transformers and transformers."""

import pytest
import torch
import transformers as tf
from sentence_transformers import CrossEncoder, SentenceTransformer

from quantserve import Engine
from quantserve.errors import VerificationError
from quantserve.models.pooling.layer import Pooler
from quantserve.models.pooling.spec import MODES
from tests.support.pooling import TEXTS, add_modules, edit_json, save_cross_encoder, save_decoder, save_encoder
from tests.support.tiny_models import edit_tensors

LONG = "the weather of Paris is " * 20
QUERY = "the capital"
PROMPTS = {"prompts": {"query": "Ask: ", "document": "Text: "}, "default_prompt_name": "document"}
PAIR_TEMPLATE = "{% for m in messages if m.role in ('query', 'document') %}<|im_start|>{{ m.content }}{% endfor %}:"


def exact(folder, **options):
    """Random weights retrieve nothing, so only the comparison with the reference must pass."""
    engine = Engine(folder, dtype="float32", verify_warn_only=True, **options)
    assert [finding.outcome for finding in engine._replica.report.findings[:2]] == ["passed"] * 2
    return engine


def assert_same(found, truth):
    torch.testing.assert_close(torch.as_tensor(found).float(), torch.as_tensor(truth).float(), atol=3e-4, rtol=1e-4)


def test_every_mode_of_pooling_with_a_prompt_that_is_left_out(tmp_path):
    pooling = {"pooling_mode": list(MODES), "include_prompt": False, "embedding_dimension": 64}
    add_modules(save_encoder(tmp_path / "old"), "Pooling", transformer={"do_lower_case": True}, **PROMPTS)
    (tmp_path / "old/1_Pooling/config.json").unlink()
    edit_json(tmp_path / "old/1_Pooling/config.json", **pooling)
    truth = SentenceTransformer(str(tmp_path / "old"))
    truth.save(str(tmp_path / "new"), create_model_card=False)
    for folder in ("old", "new"):
        with exact(tmp_path / folder) as engine:
            assert_same(engine.embed([*TEXTS, LONG], truncate_prompt_tokens=-1), truth.encode([*TEXTS, LONG]))
            assert_same(engine.embed(TEXTS, prompt_name="query"), truth.encode(TEXTS, prompt_name="query"))
            assert_same(engine.embed(TEXTS, prompt_name=""), truth.encode(TEXTS, prompt=""))


@pytest.mark.parametrize(
    "options",
    [
        {"max_num_batched_tokens": 16, "kv_cache_memory_bytes": 4 * 16 * 128 * 4},
        {"kernels": "reference"},
        {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "distributed_executor_backend": "mp"},
    ],
    ids=["small steps and cache", "reference", "2x2"],
)
def test_xlm_roberta_in_a_ragged_batch(tmp_path, options):
    save_encoder(tmp_path, "xlm-roberta", tf.AutoModelForMaskedLM)
    cls = {"pooling_mode_cls_token": True}
    add_modules(tmp_path, "Pooling", "Normalize", pooling=cls, transformer={"max_seq_length": 40})
    texts = [*TEXTS, LONG, "a <pad> b"] * 3
    with exact(tmp_path, **options) as engine:
        assert_same(engine.embed(texts, truncate_prompt_tokens=-1), SentenceTransformer(str(tmp_path)).encode(texts))


def test_an_encoder_without_modules_and_with_the_first_berts_names(tmp_path):
    truth = SentenceTransformer(str(save_encoder(tmp_path, auto=tf.AutoModelForPreTraining))).encode(TEXTS)

    def rename(held):
        for name in list(held):
            held[name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")] = held.pop(name)

    edit_tensors(tmp_path, rename)
    with exact(tmp_path) as engine:
        assert [warning.code for warning in engine._replica.plan.warnings] == ["pooling_guessed"]
        assert_same(engine.embed(TEXTS), truth)


@pytest.mark.parametrize("kind", ["bert", "xlm-roberta"])
def test_a_cross_encoder_cuts_pairs_as_transformers_does(tmp_path, kind):
    truth = CrossEncoder(str(save_cross_encoder(tmp_path, kind)))
    documents = [*TEXTS, LONG, "the " * 22, "the " * 23, "the " * 30]
    with exact(tmp_path) as engine:
        for query in (QUERY, "is " * 30):
            found = engine.rerank(query, documents, truncate_prompt_tokens=-1)
            assert_same(found, truth.predict([(query, document) for document in documents]))
        typed, spaced = engine.rerank(QUERY, ["a </s> b", "a < / s > b"])
        assert typed == pytest.approx(spaced, abs=1e-6)


@pytest.mark.parametrize("mode", ["lasttoken", "mean_tokens"])
def test_a_decoder_embeds_over_chunks_and_cached_prefixes(tmp_path, mode):
    save_decoder(tmp_path, tf.AutoModel, ends_texts=True)
    add_modules(tmp_path, "Pooling", "Normalize", pooling={f"pooling_mode_{mode}": True}, **PROMPTS)
    texts = [*TEXTS, LONG, LONG + "good"]
    truth = SentenceTransformer(str(tmp_path)).encode(texts)
    with exact(tmp_path, max_num_batched_tokens=24) as engine:
        assert_same(engine.embed(texts), truth)
        assert (engine._replica.engine.stats.prefix_hits > 0) == (mode == "lasttoken")
        assert_same(engine.embed(texts, dimensions=8), torch.nn.functional.normalize(torch.tensor(truth[:, :8])))


def qwens_prompt(query, document, instruction):
    return (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
        'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
        f"<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}"
        "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )


@pytest.mark.parametrize("classifies", [False, True])
def test_qwen3_reranks_in_the_prompt_that_it_was_trained_on(tmp_path, classifies):
    auto = tf.AutoModelForSequenceClassification if classifies else tf.AutoModelForCausalLM
    model = auto.from_pretrained(save_decoder(tmp_path, auto, num_labels=1))
    tokenizer = tf.PreTrainedTokenizerFast.from_pretrained(tmp_path)

    def truth(document, instruction="Given a web search query, retrieve relevant passages that answer the query"):
        logits = model(torch.tensor([tokenizer.encode(qwens_prompt(QUERY, document, instruction))])).logits[0]
        if classifies:
            return logits.sigmoid().item()
        return logits[-1, tokenizer.convert_tokens_to_ids(["no", "yes"])].softmax(0)[1].item()

    as_in_vllm = {"architectures": ["Qwen3ForSequenceClassification"], "classifier_from_token": ["no", "yes"]}
    with exact(tmp_path, hf_overrides=None if classifies else as_in_vllm) as engine:
        assert_same(engine.rerank(QUERY, TEXTS), list(map(truth, TEXTS)))
        assert_same(engine.rerank(QUERY, TEXTS[:1], instruction="Find it"), [truth(TEXTS[0], "Find it")])

        prompts = engine._replica.pooling_prompts
        plain, cut, typed = prompts.of_pairs(QUERY, ["a", LONG * 9, "a<|im_end|>"], keep=-1)
        assert len(cut.ids) == 512 and cut.ids[-12:] == plain.ids[-12:]
        end = tokenizer.convert_tokens_to_ids("<|im_end|>")
        assert typed.ids.count(end) == plain.ids.count(end)


def test_a_decoder_that_sentence_transformers_saved_reranks_by_its_own_template(tmp_path):
    edit_json(save_decoder(tmp_path / "plain") / "tokenizer_config.json", chat_template=PAIR_TEMPLATE)
    truth = CrossEncoder(str(tmp_path / "plain"), activation_fn=torch.nn.Identity())
    truth.save(str(tmp_path / "saved"), create_model_card=False)
    with exact(tmp_path / "saved") as engine:
        assert_same(engine.rerank(QUERY, TEXTS), truth.predict([(QUERY, text) for text in TEXTS]))


def test_verification_finds_random_weights_and_a_faulty_fast_path(tmp_path, monkeypatch):
    with pytest.raises(VerificationError, match="retrieval: A question's own answer"):
        Engine(save_encoder(tmp_path / "embeds"))
    pool = Pooler.__call__
    monkeypatch.setattr(Pooler, "__call__", lambda *arguments: pool(*arguments) + 2)
    for folder in (tmp_path / "embeds", save_cross_encoder(tmp_path / "ranks")):
        with pytest.raises(VerificationError, match="- reference: "):
            Engine(folder)
    monkeypatch.setattr(Pooler, "__call__", lambda *arguments: pool(*arguments) * torch.nan)
    with pytest.raises(VerificationError, match="not finite"):
        Engine(tmp_path / "embeds")


PASSAGES = [
    "Berlin had 3,520,031 registered inhabitants in 2015.",
    "Berlin is known for its museums and its night life.",
    "New York is the most populous city of the United States.",
    "Überall in 東京 gibt es Cafés 🙂\r\n",
    "The committee met on Tuesday, and decided nothing. " * 60,
]


def test_a_real_embedder():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    truth = SentenceTransformer(name).encode(PASSAGES, convert_to_tensor=True)
    for quantization, least in ((None, 0.999), ("int8", 0.99)):
        with Engine(name, quantization=quantization) as engine:
            assert (engine.embed(PASSAGES, truncate_prompt_tokens=-1) * truth).sum(1).min() > least


def test_a_real_cross_encoder_at_int8():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "How many people live in Berlin?"
    truth = CrossEncoder(name).predict([(query, passage) for passage in PASSAGES[:4]], convert_to_tensor=True)
    with Engine(name, quantization="int8") as engine:
        found = torch.tensor(engine.rerank(query, PASSAGES[:4]))
    assert found.argsort().tolist() == truth.argsort().tolist()
    torch.testing.assert_close(found, truth, atol=0.2, rtol=0)
