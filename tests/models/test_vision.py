"""Qwen's preprocessing, tower and positions against transformers. `test_towers.py` has the other families."""

import numpy as np
import pytest
import torch
import transformers as tf
from torch.utils._python_dispatch import TorchDispatchMode

from quantserve.errors import InvalidRequest
from quantserve.models.interface import ImageSpan
from quantserve.models.vision import layers
from tests.support.checkpoints import editing_json
from tests.support.threaded_ranks import ThreadedRanks, plan_for
from tests.support.tiny_models import (
    IMAGE_END,
    IMAGE_START,
    IMAGE_TOKEN,
    PATCH_SIZES,
    edit_tensors,
    noise_image,
    random_tokens,
    save_tiny_model,
    true_logprobs,
)

TOWERS = ["qwen2_5_vl", "qwen3_5"]


@pytest.fixture(scope="module", params=TOWERS)
def seeing(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    limits = {"shortest_edge": 3000, "longest_edge": 40000}
    processor = tf.Qwen2VLImageProcessorPil(
        patch_size=PATCH_SIZES[request.param], size=limits, image_mean=[0.4, 0.5, 0.6]
    )
    processor.save_pretrained(folder)
    return folder, save_tiny_model(folder, request.param), processor


@pytest.mark.parametrize("mode", ["RGB", "L", "P", "RGBA"])
@pytest.mark.parametrize("size", [(150, 90), (5, 9), (700, 333), (70, 112), (1000, 6)])
def test_preprocessing(seeing, size, mode):
    folder, _, processor = seeing
    image = noise_image(*size).convert(mode)
    truth = processor(images=[image], return_tensors="np")
    images = plan_for(folder).vision.images
    patches, grid = images.patches(images.resize(image)), images.grid(image.height, image.width)
    assert [1, 2 * grid[0], 2 * grid[1]] == truth["image_grid_thw"][0].tolist()
    assert patches.dtype == np.uint8
    normalized = (patches / 255 - np.array(images.mean)[:, None]) / np.array(images.std)[:, None]
    for frame in truth["pixel_values"].reshape(len(patches), 3, 2, -1).transpose(2, 0, 1, 3):
        np.testing.assert_allclose(normalized, frame, atol=1e-5)


@pytest.mark.parametrize("most_tokens", [7, 10**6])
def test_the_trial_image_is_as_large_as_any(seeing, most_tokens):
    ranks = ThreadedRanks(plan_for(seeing[0]))
    images = ranks.plan.vision.images
    real = images.patches(images.resize(noise_image(900, 900)))
    pixels = images.largest(most_tokens)
    patches = images.patches(pixels)
    assert min(len(real), 4 * most_tokens) <= len(patches) < 8 * min(len(real) // 4, most_tokens)
    assert len(ranks.on_stage(0, lambda rank: rank.encode_image(pixels))) == len(patches) // 4


class FloatSizes(TorchDispatchMode):
    """Notes the most elements that any float tensor has."""

    largest = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if torch.is_tensor(result) and result.is_floating_point():
            self.largest = max(self.largest, result.numel())
        return result


def test_only_a_few_patches_are_floats_at_a_time(seeing, monkeypatch):
    ranks = ThreadedRanks(plan_for(seeing[0]))
    pixels = np.asarray(noise_image(448, 448))
    at_once = ranks.models[0].encode_image(pixels)
    monkeypatch.setattr(layers, "PATCHES_AT_ONCE", 50)
    with FloatSizes() as floats:
        in_pieces = ranks.models[0].encode_image(pixels)
    assert floats.largest < pixels.size / 2
    torch.testing.assert_close(in_pieces, at_once, atol=1e-4, rtol=0)


def test_a_sliver_is_refused(seeing):
    with pytest.raises(InvalidRequest, match="402x2"):
        plan_for(seeing[0]).vision.images.resize(noise_image(402, 2))


@pytest.mark.parametrize(("tensor", "pipeline"), [(1, 1), (2, 1), (3, 1), (1, 2)])
@pytest.mark.parametrize("seeing", PATCH_SIZES, indirect=True)
def test_a_prompt_with_an_image(seeing, tensor, pipeline):
    folder, model, processor = seeing
    ranks, image = ThreadedRanks(plan_for(folder, tensor, pipeline)), noise_image(150, 90)
    resized = ranks.plan.vision.images.resize(image)
    rows, columns = ranks.plan.vision.images.grid(image.height, image.width)
    assert (rows, columns) == (3, 5), "the edge windows must be partial"
    tokens = [7, 8, IMAGE_START, *[IMAGE_TOKEN] * 15, IMAGE_END, *random_tokens(5)]
    is_image = torch.tensor(tokens) == IMAGE_TOKEN
    pixels = processor(images=[image], return_tensors="pt")
    truth = true_logprobs(model, tokens, mm_token_type_ids=is_image.int()[None], **pixels)

    in_image = [(3, 3 + row, 3 + column) for row in range(rows) for column in range(columns)]
    positions = [(p, p, p) for p in range(3)] + in_image + [(p, p, p) for p in range(8, 14)]
    span = ImageSpan(start=3, length=15, grid=(3, 5))
    for count in (2, 10, len(tokens)):
        assert ranks.models[-1].positions([span], count).T.tolist() == list(map(list, positions[:count]))
    step = {
        "positions": torch.tensor(positions, dtype=torch.int32).T,
        "image_rows": is_image.nonzero()[:, 0],
        "image_embeddings": ranks.on_stage(0, lambda rank: rank.encode_image(resized)),
    }
    torch.testing.assert_close(ranks.head(ranks.hidden(tokens, [len(tokens)], step)), truth, atol=2e-3, rtol=0)


@pytest.mark.parametrize("kind", TOWERS)
def test_language_model_only_ignores_a_broken_or_absent_tower(tmp_path, kind):
    save_tiny_model(tmp_path, kind)
    whole = plan_for(tmp_path).ranks[0].weight_bytes
    edit_tensors(tmp_path, lambda tensors: tensors.pop(next(name for name in tensors if "attn.qkv.weight" in name)))
    assert [problem.code for problem in plan_for(tmp_path).problems] == ["missing_tensor"]
    text_only = plan_for(tmp_path, language_model_only=True)
    assert (text_only.problems, text_only.vision) == ([], None)
    assert text_only.ranks[0].weight_bytes < whole

    edit_tensors(tmp_path, lambda tensors: [tensors.pop(name) for name in list(tensors) if "visual." in name])
    plan = plan_for(tmp_path)
    assert (plan.problems, plan.vision) == ([], None)
    assert "no_vision_tower" in [warning.code for warning in plan.warnings]


@pytest.mark.parametrize("kind", TOWERS)
def test_a_tower_with_fewer_heads_than_ranks_is_copied_to_each(tmp_path, kind):
    save_tiny_model(tmp_path, kind)
    with editing_json(tmp_path) as config:
        config["vision_config"]["num_heads"] = 2
    pixels = plan_for(tmp_path).vision.images.resize(noise_image(150, 90))
    alone, copied = (
        ThreadedRanks(plan_for(tmp_path, tensor)).on_stage(0, lambda rank: rank.encode_image(pixels))
        for tensor in (1, 3)
    )
    torch.testing.assert_close(copied, alone)
