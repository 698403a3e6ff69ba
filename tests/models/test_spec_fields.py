"""Every field of every spec is honoured or refused, by the serving path and by the reference alike."""

import importlib
import pkgutil
import shutil
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cache

import pytest
import torch

from quantserve import models
from quantserve.checkpoint import open_checkpoint
from quantserve.formats.dense import DenseWeight
from quantserve.models.describe import tensors
from quantserve.models.describe.tensors import Vector
from quantserve.models.interface import ImageSpan
from quantserve.models.reference import run_reference
from quantserve.plan.layout import lay_out
from quantserve_kernels.activations import Activation
from quantserve_kernels.cpu import NativeOps
from quantserve_kernels.routing import Routing, Scoring
from tests.support.threaded_ranks import ThreadedRanks, plan_for, step_inputs
from tests.support.tiny_models import HYBRID, edit_tensors, noise_image, random_tokens, save_tiny_model

TOKENS = random_tokens(12)
PICTURE = noise_image(330, 270)


def rewrite(node, class_name, edit):
    """A copy of a description with `edit` applied to every instance of a class."""
    if type(node).__name__ == class_name:
        return edit(node)
    if isinstance(node, tuple):
        return tuple(rewrite(child, class_name, edit) for child in node)
    if type(node) in spec_classes():
        changed = {field.name: rewrite(getattr(node, field.name), class_name, edit) for field in fields(node)}
        return replace(node, **changed)
    return node


@cache
def spec_classes():
    found = set()
    for entry in pkgutil.walk_packages(models.__path__, f"{models.__name__}."):
        for name, value in vars(importlib.import_module(entry.name)).items():
            if is_dataclass(value) and (
                name.endswith("Spec") or value is Routing or value.__module__ == tensors.__name__
            ):
                found.add(value)
    return found


@dataclass(frozen=True, kw_only=True)
class OtherWeight(DenseWeight):
    def load(self, rows, columns):
        return -1.5 * super().load(rows, columns)


def other(node):
    """The same shapes, with other numbers in them."""
    if isinstance(node, DenseWeight):
        return OtherWeight(**vars(node))
    node = rewrite(node, "Vector", lambda vector: replace(vector, name=f"other.{vector.name}"))
    return rewrite(node, "Matrix", lambda matrix: replace(matrix, stored=other(matrix.stored)))


def to(value):
    return lambda _: value


def double(value):
    return 2 * value


def every_second(rows):
    return rows[::2]


def each(class_name, names, change=other):
    return {f"{class_name}.{name}": change for name in names.split()}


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
    **each("DeltaNetSpec", "qkv convolution z a b a_log dt_bias norm out"),
    **each("MlpSpec", "up down"),
    "MlpSpec.gate": to(None),
    "MlpSpec.activation": to(Activation.GELU_TANH),
    "Norm.weight": other,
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
# The reference computes neither of these two. Other tests hold them to transformers.
CHANGES_DRAFTS = {
    "ModelSpec.mtp": other,
    **each("MtpSpec", "embedding_norm hidden_norm join layer norm"),
}
CHANGES_PICTURES = {
    "ModelSpec.vision": other,
    "RopeSpec.axes": to(None),
    **each("VisionSpec", "patch_weight layers merger_norm merger"),
    **each("VisionSpec", "patch_bias positions", to(None)),
    "VisionSpec.images": lambda images: replace(images, mean=(0.1, 0.2, 0.3)),
    "VisionSpec.rope_theta": to(3.0),
    **each("VisionLayerSpec", "attention_norm attention feed_forward_norm feed_forward"),
    **each("VisionAttentionSpec", "q k v out"),
    "VisionAttentionSpec.heads": to(2),
    "VisionAttentionSpec.window_side": to(2),
    "VisionNormSpec.weight": other,
    "VisionNormSpec.bias": to(None),
    "VisionNormSpec.eps": to(0.5),
    **each("ImageSpec", "mean std", to((0.1, 0.2, 0.3))),
    "ImageSpec.min_pixels": double,
    "ImageSpec.max_pixels": to(10000),
    "ImageSpec.resample": to(0),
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
    "VisionSpec.is_split": "test_vision.py: test_a_tower_with_fewer_heads_than_ranks_is_copied_to_each",
    **each("ImageSpec", "token_id patch_size merge_size", "test_config_fields.py"),
}


class Subject:
    def __init__(self, folder, kind, paths, **settings):
        save_tiny_model(folder / "model", kind, **settings)
        plan = plan_for(folder / "model", 2, speculative_config={"method": "mtp"})
        plan.raise_problems()
        shutil.copytree(folder / "model", folder / "doubled")
        edit_tensors(folder / "doubled", lambda held: held.update({f"other.{n}": -1.5 * held[n] for n in held}))
        self.plan = replace(plan, opened=open_checkpoint(str(folder / "doubled")))
        self.model = plan.model
        self.unchanged = {path: getattr(self, path)(self.model) for path in paths}

    def changed(self, field, change, model=None):
        class_name, name = field.split(".")
        return rewrite(
            model or self.model, class_name, lambda spec: replace(spec, **{name: change(getattr(spec, name))})
        )

    def ranks(self, model, tensor=2, ops=None):
        """Two ranks, so that a field which sharding loses shows too."""
        options = replace(self.plan.options, tensor_parallel_size=tensor)
        return ThreadedRanks(replace(self.plan, options=options, described=model, ranks=lay_out(model, tensor, 1)), ops)

    def reference(self, model):
        return run_reference(self.plan.checkpoint, model, [TOKENS]).logprobs[0]

    def served(self, model):
        ranks = self.ranks(replace(model, vision=None, mtp=None))
        return ranks.head(ranks.hidden(TOKENS, [len(TOKENS) - 1, len(TOKENS)]))

    def drafts(self, model):
        return self.ranks(replace(model, vision=None)).drafts(TOKENS)

    def pictured(self, model):
        """The log-probabilities after the picture's last tokens, and after some text."""
        ranks, images = self.ranks(replace(model, mtp=None)), model.vision.images
        embeddings = ranks.on_stage(0, lambda rank: rank.encode_image(images.resize(PICTURE)))
        span = ImageSpan(start=0, length=len(embeddings), grid=images.grid(PICTURE.height, PICTURE.width))
        tokens = [images.token_id] * span.length + TOKENS
        step = {
            "positions": torch.tensor(ranks.models[0].positions([span], len(tokens)), dtype=torch.int32),
            "image_rows": torch.arange(span.length),
            "image_embeddings": embeddings,
        }
        return ranks.head(ranks.hidden(tokens, [len(tokens)], step))[-len(TOKENS) - 4 :]


@pytest.fixture(scope="module")
def subject(tmp_path_factory):
    """It has every kind of block but experts, an MTP head and a vision tower."""
    paths = ("served", "drafts", "pictured")
    return Subject(tmp_path_factory.mktemp("specs"), "qwen3_5", paths, attention_bias=True, **HYBRID)


@pytest.fixture(scope="module")
def with_experts(tmp_path_factory):
    """A GLM, with a gate on its shared expert too."""
    subject = Subject(tmp_path_factory.mktemp("experts"), "glm4_moe", ())
    model = replace(subject.model, mtp=None)
    subject.model = rewrite(model, "ExpertsSpec", lambda spec: replace(spec, shared_gate=spec.shared.up.take(range(1))))
    subject.unchanged["served"] = subject.served(subject.model)
    return subject


def assert_differs(found, unchanged):
    assert (found - unchanged).abs().max() > 0.01


def test_every_field_has_a_case():
    declared = {f"{spec.__name__}.{field.name}" for spec in spec_classes() for field in fields(spec)}
    assert declared == {
        *CHANGES_TEXT,
        *CHANGES_EXPERTS,
        *CHANGES_DRAFTS,
        *CHANGES_PICTURES,
        *REFUSED,
        *TESTED_ELSEWHERE,
    }


@pytest.mark.parametrize("field", CHANGES_TEXT)
def test_a_field_changes_both_paths_alike(subject, field):
    model = subject.changed(field, CHANGES_TEXT[field])
    served = subject.served(model)
    assert_differs(served, subject.unchanged["served"])
    torch.testing.assert_close(served, subject.reference(model), atol=2e-3, rtol=0)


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


@pytest.mark.parametrize("field", CHANGES_PICTURES)
def test_a_field_changes_what_is_seen(subject, field):
    assert_differs(subject.pictured(subject.changed(field, CHANGES_PICTURES[field])), subject.unchanged["pictured"])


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
