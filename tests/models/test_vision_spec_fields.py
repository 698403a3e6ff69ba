"""Every field of a vision tower's spec changes what is seen. Other tests hold the towers to transformers."""

from dataclasses import replace

import pytest
import torch

from quantserve.models.interface import ImageSpan
from tests.support.changed_specs import TOKENS, Subject, assert_differs, declared_fields, double, each, other, to
from tests.support.tiny_models import HYBRID, noise_image

PICTURE = noise_image(330, 270)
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
TESTED_ELSEWHERE = {
    "VisionSpec.is_split": "test_vision.py: test_a_tower_with_fewer_heads_than_ranks_is_copied_to_each",
    **each("ImageSpec", "token_id patch_size merge_size", "test_vision_config_fields.py"),
}


class SeeingSubject(Subject):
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
    return SeeingSubject(tmp_path_factory.mktemp("specs"), "qwen3_5", ["pictured"], **HYBRID)


def test_every_field_has_a_case():
    assert declared_fields(of_vision=True) == {*CHANGES_PICTURES, *TESTED_ELSEWHERE} - {
        "ModelSpec.vision",
        "RopeSpec.axes",
    }


@pytest.mark.parametrize("field", CHANGES_PICTURES)
def test_a_field_changes_what_is_seen(subject, field):
    assert_differs(subject.pictured(subject.changed(field, CHANGES_PICTURES[field])), subject.unchanged["pictured"])
