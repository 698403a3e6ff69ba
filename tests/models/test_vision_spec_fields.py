"""Every field of a vision tower's spec changes what is seen. Other tests hold the towers to transformers."""

import inspect
from dataclasses import replace
from functools import cache

import pytest

from quantserve.models.vision.gemma4.images import TokenBudgetSpec
from quantserve_kernels.activations import Activation
from tests.support.changed_specs import Subject, assert_differs, double, each, other, spec_classes, to
from tests.support.seeing_models import save_seeing_model, served_logprobs
from tests.support.threaded_ranks import plan_for
from tests.support.tiny_models import edit_tensors, noise_image

PICTURES = [noise_image(150, 90)]


# For each family, a map from a field to a function from its value to another.
CHANGES = {
    "qwen3_vl": {
        "ModelSpec.vision": other,
        "RopeSpec.axes": to(None),
        **each("QwenTowerSpec", "patch_weight layers"),
        **each("QwenTowerSpec", "patch_bias position_table", to(None)),
        "QwenTowerSpec.rope_theta": to(3.0),
        "QwenTowerSpec.mergers": lambda mergers: mergers[:-1],
        **each("MergerSpec", "norm mlp"),
        "MergerSpec.after_layer": to(0),
        **each("VisionLayerSpec", "attention_norm attention feed_forward_norm feed_forward"),
        **each("VisionAttentionSpec", "q k v out"),
        "VisionAttentionSpec.heads": double,
        "VisionAttentionSpec.window_side": to(2),
        "VisionNormSpec.weight": other,
        "VisionNormSpec.bias": to(None),
        "VisionNormSpec.eps": to(0.5),
        **each("ImageSpec", "mean std", to((0.1, 0.2, 0.3))),
        "ImageSpec.sizing": to(TokenBudgetSpec(tokens=6)),
        "ImageSpec.resample": to(0),
        "PixelRangeSpec.min_pixels": to(30000),
        "PixelRangeSpec.max_pixels": to(10000),
    },
    "gemma3": {
        **each("SiglipSpec", "patch_weight patch_bias position_table layers norm token_norm projection"),
        "SquareSpec.side": to(2),
    },
    "gemma4": {"Gemma4TowerSpec.standardization": to(None)},
    "gemma4_edge": {
        **each("Gemma4TowerSpec", "patch_projection position_table layers projection"),
        "Gemma4TowerSpec.rope_theta": to(3.0),
        "Gemma4TowerSpec.token_norm_eps": to(500.0),
        **each("Gemma4LayerSpec", "attention mlp norm_before_attention norm_after_attention"),
        **each("Gemma4LayerSpec", "norm_before_mlp norm_after_mlp"),
        **each("Gemma4AttentionSpec", "q k v out q_norm k_norm"),
        "Gemma4AttentionSpec.v_norm_eps": to(5.0),
        **each("Gemma4MlpSpec", "gate up down"),
        "Gemma4MlpSpec.activation": to(Activation.SILU),
        "ClippedSpec.matrix": other,
        **each("ClippedSpec", "input_bounds output_bounds", to(None)),
        "TokenBudgetSpec.tokens": to(30),
    },
    "gemma4_unified": {
        **each("UnifiedEmbedderSpec", "pixel_norm patch_projection patch_norm position_table position_norm projection"),
        "UnifiedEmbedderSpec.token_norm_eps": to(5.0),
    },
}
CASES = [(family, field) for family, changes in CHANGES.items() for field in changes]
TESTED_ELSEWHERE = {
    "VisionSpec.images": "the cases of ImageSpec",
    "VisionSpec.is_split": "test_vision.py: test_a_tower_with_fewer_heads_than_ranks_is_copied_to_each",
    **each("ImageSpec", "token_id patch_size merge_size", "test_vision_config_fields.py"),
    "ImageSpec.markup": "tests/api/test_image_prompts.py",
    **each("MarkupSpec", "mark replacement", "tests/api/test_image_prompts.py"),
}


class SeeingSubject(Subject):
    def __init__(self, folder, kind):
        save_seeing_model(folder, kind)
        edit_tensors(folder, lambda held: held.update({f"other.{name}": -1.5 * held[name] for name in held}))
        self.plan = replace(plan_for(folder, 2), problems=[])  # it has no place for the other tensors
        self.model = self.plan.model
        self.unchanged = self.pictured(self.model)

    def pictured(self, model):
        """The log-probabilities after the picture's last tokens, and after some text."""
        return served_logprobs(self.ranks(model), PICTURES)[-8:]


@pytest.fixture(scope="module")
def subjects(tmp_path_factory):
    return cache(lambda family: SeeingSubject(tmp_path_factory.mktemp(family), family))


def test_every_field_has_a_case():
    specs = [spec for spec in spec_classes() if ".vision." in spec.__module__]
    declared = {f"{spec.__name__}.{name}" for spec in specs for name in inspect.get_annotations(spec)}
    assert declared | {"ModelSpec.vision", "RopeSpec.axes"} == {field for _, field in CASES} | TESTED_ELSEWHERE.keys()


@pytest.mark.parametrize(("family", "field"), CASES)
def test_a_field_changes_what_is_seen(subjects, family, field):
    subject = subjects(family)
    assert_differs(subject.pictured(subject.changed(field, CHANGES[family][field])), subject.unchanged)
