"""As `test_config_fields.py`, for the families that see, and for their image processors' fields too."""

import pytest
import torch
import transformers as tf

from tests.support.changed_fields import (
    CONFIG,
    MORE_VALUES,
    TOKENS,
    WINDOW,
    YARN,
    Subject,
    assert_every_field_is_honoured_or_refused,
    save_for_changes,
)
from tests.support.config_fields import (
    processor_fields,
)
from tests.support.threaded_ranks import ThreadedRanks
from tests.support.tiny_models import (
    HYBRID,
    IMAGE_END,
    IMAGE_START,
    IMAGE_TOKEN,
    PATCH_SIZES,
    noise_image,
    true_logprobs,
)

pytestmark = pytest.mark.filterwarnings("ignore")

PROCESSOR = "preprocessor_config.json"
IMAGE = noise_image(150, 90)
FAMILIES = {
    "qwen2_5_vl": WINDOW | {"rope_parameters": YARN | {"mrope_section": [4, 6, 6]}},
    "qwen3_5": HYBRID,
}


class QwenSubject(Subject):
    more_values = MORE_VALUES | {"min_pixels": [16000], "max_pixels": [2000]}

    def processor(self):
        return tf.Qwen2VLImageProcessorPil.from_pretrained(self.folder)

    def theirs(self):
        model = tf.AutoModelForImageTextToText.from_pretrained(self.folder, dtype=torch.float32).requires_grad_(False)
        pixels = self.processor()(images=[IMAGE], return_tensors="pt")
        tokens = prompt_with_image(int(pixels["image_grid_thw"].prod()) // 4)
        is_image = torch.tensor([tokens]) == IMAGE_TOKEN
        return true_logprobs(model, tokens, mm_token_type_ids=is_image.int(), **pixels), model

    def ours(self, plan):
        ranks = ThreadedRanks(plan)
        pixels = plan.vision.images.resize(IMAGE)
        rows, columns = plan.vision.images.grid(IMAGE.height, IMAGE.width)
        tokens = prompt_with_image(rows * columns)
        after = 1 + max(rows, columns)
        positions = [(0, 0, 0)]
        positions += [(1, 1 + row, 1 + column) for row in range(rows) for column in range(columns)]
        positions += [(after + step,) * 3 for step in range(len(tokens) - len(positions))]
        step = {
            "positions": torch.tensor(positions, dtype=torch.int32).T,
            "image_rows": (torch.tensor(tokens) == plan.vision.images.token_id).nonzero()[:, 0],
            "image_embeddings": ranks.models[0].encode_image(pixels),
        }
        return ranks.head(ranks.hidden(tokens, [len(tokens)], step))

    def served_plan(self):
        """None if images are refused, too."""
        plan = super().served_plan()
        return plan if plan and plan.vision else None

    def discover_fields(self):
        fields = super().discover_fields()
        text = tf.AutoConfig.from_pretrained(self.folder).text_config
        fields[CONFIG,] |= text.to_diff_dict().keys() | {"rope_theta"}  # older configs have copies
        return fields | {(PROCESSOR,): processor_fields(self.processor()), (PROCESSOR, "size"): set()}


def prompt_with_image(image_tokens):
    return [IMAGE_START, *[IMAGE_TOKEN] * image_tokens, IMAGE_END, *TOKENS[:8]]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_changed_field_gives_transformers_result_or_a_problem(tmp_path, family):
    save_for_changes(tmp_path, family, FAMILIES[family])
    size = {"shortest_edge": 3000, "longest_edge": 12000}
    processor = tf.Qwen2VLImageProcessorPil(patch_size=PATCH_SIZES[family], size=size, image_mean=[0.4, 0.5, 0.6])
    processor.save_pretrained(tmp_path)
    assert_every_field_is_honoured_or_refused(QwenSubject(tmp_path))
