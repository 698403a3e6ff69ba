"""Every field of every spec is honoured or refused, by the serving path and by the reference alike."""

from dataclasses import replace
from functools import cache

import pytest
import torch

from quantserve.models.describe import tensors
from quantserve.models.describe.rope import QueryScaleSpec
from quantserve.models.describe.tensors import Vector
from quantserve_kernels.activations import Activation
from quantserve_kernels.cpu import NativeOps
from quantserve_kernels.routing import Routing, Scoring
from tests.support.changed_specs import (
    TOKENS,
    Subject,
    assert_differs,
    declared_fields,
    double,
    each,
    every_second,
    other,
    rewrite,
    to,
)
from tests.support.pooling import POOLING_FIELDS
from tests.support.threaded_ranks import step_inputs
from tests.support.tiny_models import HYBRID


def hidden_norm(_):
    name = "model.language_model.norm.weight"
    return tensors.Norm(weight=Vector(name=name, shape=(128,), rows=range(128)), eps=1e-6, offset=1.0)


# Each maps a field to a function from its value to another.
CHANGES_TEXT = {
    **each("ModelSpec", "embedding layers norm head"),
    "ModelSpec.embedding_scale": to(3.0),
    "ModelSpec.logit_scale": to(0.4),
    "ModelSpec.logit_soft_cap": to(1.5),
    "LayerSpec.sublayers": lambda sublayers: (*sublayers, sublayers[0]),
    **each("SublayerSpec", "norm_before block"),
    "SublayerSpec.norm_after": hidden_norm,
    "SublayerSpec.residual_scale": to(0.3),
    **each("AttentionSpec", "q k v out"),
    **each("AttentionSpec", "q_norm k_norm rope", to(None)),
    "AttentionSpec.scale": double,
    "AttentionSpec.window": to(3),
    "RopeSpec.frequencies": lambda frequencies: frequencies[::-1],
    "RopeSpec.magnitude": double,
    "RopeSpec.query_scale": to(QueryScaleSpec(beta=2.0, period=3)),
    "AttentionSpec.v_norm_eps": to(0.5),
    **each("DeltaNetSpec", "qkv convolution z a b a_log dt_bias norm out"),
    **each("MlpSpec", "up down"),
    "MlpSpec.gate": to(None),
    "MlpSpec.activation": to(Activation.GELU_TANH),
    "Norm.weight": other,
    "Norm.factor": double,
    "Norm.eps": to(0.5),
    "Norm.offset": lambda offset: offset + 0.5,
    "Matrix.stored": other,
    "Matrix.bias": to(None),
    "Vector.name": lambda name: f"other.{name}",
}
CHANGES_EXPERTS = {
    **each("ExpertsSpec", "router gate up down"),
    **each("ExpertsSpec", "choice_bias shared_gate", to(None)),
    "ExpertsSpec.routing": to(Routing(scoring=Scoring.SOFTMAX, top_k=2, normalize=False)),
    "ExpertsSpec.activation": to(Activation.GELU_TANH),
    "ExpertsSpec.shared": other,
    "Routing.scoring": to(Scoring.SOFTMAX),
    "Routing.top_k": double,
    "Routing.normalize": to(False),
    "Routing.scale": double,
    "Routing.groups": double,
    "Routing.top_groups": to(1),
    "Matrices.whole": lambda whole: whole[::-1],
}
# By the tiny model that has them.
CHANGES_BY_FAMILY = {
    "gemma4_edge": {
        "ModelSpec.layer_embeddings": other,
        **each("LayerEmbeddingsSpec", "table projection norm"),
        "LayerSpec.output_scale": to(None),
        **each("SharedAttentionSpec", "q q_norm out"),
        "SharedAttentionSpec.scale": double,
        "SharedAttentionSpec.rope": lambda rope: replace(rope, magnitude=2.0),
        **each("EmbeddingGateSpec", "gate down"),
        "EmbeddingGateSpec.activation": to(Activation.SILU),
        "EmbeddingGateSpec.first_column": to(0),
    },
    "gemma4_moe": {
        "SublayerSpec.branch": to(None),
        **each("BranchSpec", "block norm_after norm_of_sum"),
        **each("ExpertsSpec", "router_norm expert_scales input_norm", to(None)),
    },
    "gpt_oss": {
        "AttentionSpec.sinks": to(None),
        "ClampedSwiglu.alpha": double,
        "ClampedSwiglu.limit": double,
    },
    "mistral4": {
        **each("LatentAttentionSpec", "q_down q_norm q kv_down kv_norm kv_up out"),
        "LatentAttentionSpec.scale": double,
        "LatentAttentionSpec.rope": lambda rope: replace(rope, magnitude=2.0),
        "LatentAttentionSpec.adjacent_pairs": to(False),
        "QueryScaleSpec.period": to(2),
    },
    "nemotron3": {
        **each("MambaSpec", "xbc convolution z dt dt_bias a_log skip norm out"),
        "MambaSpec.convolution_bias": to(()),
        **each("ExpertsSpec", "to_latent from_latent"),
    },
    "phi3": {
        "RopeSpec.short_context": to(5),
        "RopeSpec.short_frequencies": lambda frequencies: frequencies[::-1],
    },
}
REFUSED_BY_FAMILY = {
    "gemma4_edge": {
        "ModelSpec.carried_width": double,
        "SharedAttentionSpec.heads": double,
        "SharedAttentionSpec.kv_heads": double,
        "SharedAttentionSpec.window": to(3),
    },
    "mistral4": each("LatentAttentionSpec", "heads plain_dim", double),
    "nemotron3": {"MambaSpec.heads": double, "MambaSpec.groups": to(4)},
}
# The reference does not compute the MTP head. Other tests hold it to transformers.
CHANGES_DRAFTS = {
    "ModelSpec.mtp": other,
    **each("MtpSpec", "embedding_norm hidden_norm join layer norm"),
}
REFUSED = {
    **each("ModelSpec", "hidden_size vocab_size", double),
    "ModelSpec.vocab_widths": to((128, 131)),
    **each("AttentionSpec", "heads kv_heads head_dim", double),
    "AttentionSpec.gated": to(False),
    "AttentionSpec.norms_span_heads": to(True),
    **each("DeltaNetSpec", "heads key_heads key_dim value_dim", double),
    **each("Matrix", "rows columns", every_second),
    "Matrix.column_widths": to((64, 64)),
    "Vector.rows": every_second,
    "Vector.shape": lambda shape: (shape[0] + 1, *shape[1:]),
}
# These change no number that a forward pass computes, or only together with the tensors' shapes.
TESTED_ELSEWHERE = {
    "ModelSpec.max_positions": "tests/plan/test_problems.py",
    "LayerSpec.index": "test_architectures.py: test_the_reference_reports_the_layers_that_the_model_does",
    "AttentionSpec.module": "test_loader.py: test_an_fp8_cache_takes_the_checkpoints_scales",
    "AttentionSpec.kv_copies": "test_architectures.py: test_norms_over_all_heads_count_a_copied_kv_head_once",
    "ExpertsSpec.expert_parallel": "test_expert_parallel_decides_the_shards_and_changes_no_result",
    "Matrices.act_order": "test_unasked_act_order_experts_take_the_memory_that_was_planned",
    **each("Matrices", "held rows input_shares rank", "test_architectures.py: test_layouts_of_experts"),
    **each("Matrices", "bits_before group_size", "tests/plan/test_real_dimensions.py"),
    **each("AttentionSpec", "sees_whole_images", "the tests of Gemma's towers"),
    **each("SharedAttentionSpec", "sees_whole_images", "the tests of Gemma's towers"),
    "LayerEmbeddingsSpec.image_token": "the tests of Gemma's towers",
    "ModelSpec.unserved_tower": "the tests of refused pictures",
    "LatentAttentionSpec.module": "test_families.py: test_an_fp8_cache_of_latents",
    "QueryScaleSpec.beta": "test_config_fields.py",
    "Vector.part": "test_architectures.py, where gpt-oss has biases",
    **each("AdapterSpec", "checkpoint changes", "tests/adapters"),
    **dict.fromkeys(POOLING_FIELDS, "tests/pooling/test_spec_fields.py"),
    "ModelSpec.vision": "test_vision_spec_fields.py",
    "RopeSpec.axes": "test_vision_spec_fields.py",
}


@pytest.fixture(scope="module")
def subject(tmp_path_factory):
    """It has attention, a DeltaNet, MLPs and an MTP head."""
    paths = ("served", "drafts")
    return Subject(tmp_path_factory.mktemp("specs"), "qwen3_5", paths, attention_bias=True, **HYBRID)


@pytest.fixture(scope="module")
def with_experts(tmp_path_factory):
    """A GLM, with a gate on its shared expert too."""
    subject = Subject(tmp_path_factory.mktemp("experts"), "glm4_moe", ())
    model = replace(subject.model, mtp=None)
    subject.model = rewrite(model, "ExpertsSpec", lambda spec: replace(spec, shared_gate=spec.shared.up.take(range(1))))
    subject.unchanged["served"] = subject.served(subject.model)
    return subject


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    return cache(lambda kind: Subject(tmp_path_factory.mktemp(kind), kind, ["served"], mtp=False))


def cases(by_family):
    return [(kind, field) for kind, changes in by_family.items() for field in changes]


def test_every_field_has_a_case():
    assert declared_fields(of_vision=False) == {
        *CHANGES_TEXT,
        *CHANGES_EXPERTS,
        *CHANGES_DRAFTS,
        *REFUSED,
        *(field for _, field in cases(CHANGES_BY_FAMILY) + cases(REFUSED_BY_FAMILY)),
        *TESTED_ELSEWHERE,
    }


@pytest.mark.parametrize("field", CHANGES_TEXT)
def test_a_field_changes_both_paths_alike(subject, field):
    model = subject.changed(field, CHANGES_TEXT[field])
    served = subject.served(model)
    assert_differs(served, subject.unchanged["served"])
    torch.testing.assert_close(served, subject.reference(model), atol=2e-3, rtol=0)


@pytest.mark.parametrize(("kind", "field"), cases(CHANGES_BY_FAMILY))
def test_a_field_of_a_family_changes_both_paths_alike(family, kind, field):
    subject = family(kind)
    model = subject.changed(field, CHANGES_BY_FAMILY[kind][field])
    served = subject.served(model)
    assert_differs(served, subject.unchanged["served"])
    torch.testing.assert_close(served, subject.reference(model), atol=2e-3, rtol=0)


@pytest.mark.parametrize(("kind", "field"), cases(REFUSED_BY_FAMILY))
def test_a_field_of_a_family_is_refused(family, kind, field):
    with pytest.raises(ValueError, match=r"fit|wide|no cache"):
        family(kind).changed(field, REFUSED_BY_FAMILY[kind][field])


@pytest.mark.parametrize("field", CHANGES_EXPERTS)
def test_a_field_of_experts_changes_every_path_alike(with_experts, field):
    model = with_experts.changed(field, CHANGES_EXPERTS[field])
    truth = with_experts.reference(model)
    assert_differs(truth, with_experts.unchanged["served"])
    native = with_experts.ranks(model, 1, NativeOps(torch.float32, 1))
    for served in (with_experts.served(model), native.logprobs(TOKENS)):
        torch.testing.assert_close(served, truth, atol=2e-3, rtol=0)


@pytest.mark.parametrize(("by_expert", "sizes"), [(True, (8, 96)), (False, (16, 64))])
def test_expert_parallel_decides_the_shards_and_changes_no_result(with_experts, by_expert, sizes):
    model = with_experts.changed("ExpertsSpec.expert_parallel", to(by_expert))
    first = model.shard(0, 2).blocks[-1]
    assert (len(first.held), first.width) == sizes
    torch.testing.assert_close(with_experts.served(model), with_experts.unchanged["served"], atol=2e-3, rtol=0)


def test_a_gate_without_a_shared_expert_is_refused(with_experts):
    with pytest.raises(ValueError, match="no shared expert"):
        with_experts.changed("ExpertsSpec.shared", to(None))


@pytest.mark.parametrize("field", CHANGES_DRAFTS)
def test_a_field_changes_the_drafts(subject, field):
    assert_differs(subject.drafts(subject.changed(field, CHANGES_DRAFTS[field])), subject.unchanged["drafts"])


@pytest.mark.parametrize("field", REFUSED)
def test_a_field_is_refused_by_both_paths(subject, field):
    for path in (subject.served, subject.reference):
        with pytest.raises((ValueError, IndexError)):
            path(subject.changed(field, REFUSED[field]))


@pytest.mark.parametrize(
    ("field", "change", "message"),
    [
        ("ModelSpec.logit_soft_cap", to(0.0), "positive"),
        ("ModelSpec.embedding", lambda m: replace(m, bias=Vector(name="b", shape=(259,), rows=m.rows)), "no bias"),
        ("ModelSpec.embedding", lambda m: replace(m, stored=replace(m.stored, hadamard_size=32)), "rotation"),
        ("AttentionSpec.window", to(0), "no token"),
        ("AttentionSpec.rope", lambda rope: replace(rope, frequencies=(1.0,) * 33, axes=None), "wider"),
        ("RopeSpec.axes", to((0, 1)), "2 axes"),
    ],
)
def test_a_value_that_cannot_be_honoured_is_refused(subject, field, change, message):
    with pytest.raises(ValueError, match=message):
        subject.changed(field, change)


def test_the_rarer_fields_survive_recording_on_the_native_kernels(subject):
    model = replace(subject.model, vision=None, mtp=None, embedding_scale=3.0, logit_scale=0.4, logit_soft_cap=1.5)
    for field in ("SublayerSpec.norm_after", "SublayerSpec.residual_scale", "AttentionSpec.rope", "MlpSpec.gate"):
        model = subject.changed(field, CHANGES_TEXT[field], model)
    ops = NativeOps(torch.float32, 1)
    [rank] = subject.ranks(model, 1, ops).models
    inputs, cache = step_inputs(TOKENS, 0, len(TOKENS)), rank.new_cache(dict.fromkeys(rank.cache_kinds, 1))
    replay = ops.capture(lambda: rank.logits(rank.forward(inputs, cache)))
    torch.testing.assert_close(replay().log_softmax(-1), subject.reference(model), atol=2e-3, rtol=0)


def test_layers_have_their_own_rope_and_share_equal_tables(subject, monkeypatch):
    layer = subject.model.layers[1]
    slower = subject.changed("RopeSpec.frequencies", lambda frequencies: tuple(f / 8 for f in frequencies), layer)
    equal = subject.changed("RopeSpec.magnitude", to(1.0), layer)
    layers = tuple(replace(each, index=index) for index, each in enumerate([layer, slower, equal]))
    model = replace(subject.model, layers=layers, vision=None, mtp=None)
    ranks, lookups = subject.ranks(model, 1), []
    monkeypatch.setattr(ranks.ops, "take_rows", lambda table, rows: lookups.append(table) or table[rows.long()])
    served = ranks.head(ranks.hidden(TOKENS, [len(TOKENS)]))
    assert len(lookups) == 2
    torch.testing.assert_close(served, subject.reference(model), atol=2e-3, rtol=0)
