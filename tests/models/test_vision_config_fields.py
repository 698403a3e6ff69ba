"""As `test_config_fields.py`, for the families that see, and for their image processors' fields too."""

import pytest
import transformers as tf

from tests.support.changed_fields import (
    CONFIG,
    MORE_VALUES,
    WINDOW,
    YARN,
    Subject,
    assert_every_field_is_honoured_or_refused,
    changes_in,
    faults_in,
)
from tests.support.checkpoints import editing_json
from tests.support.config_fields import processor_fields
from tests.support.seeing_models import Seeing, save_seeing_model, served_logprobs
from tests.support.threaded_ranks import ThreadedRanks
from tests.support.tiny_models import HYBRID, noise_image, save_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore")

PROCESSOR = "preprocessor_config.json"
PICTURES = [noise_image(150, 90)]
ONE_LAYER = {"num_hidden_layers": 1}  # each change loads the model twice
SMALL_GEMMA = ONE_LAYER | {"layer_types": ["full_attention"]}
FAMILIES = {
    "gemma3": SMALL_GEMMA | {"tower": ONE_LAYER},
    "gemma4": SMALL_GEMMA | {"enable_moe_block": False, "tower": ONE_LAYER | {"use_clipped_linears": True}},
    "gemma4_unified": SMALL_GEMMA,
    "qwen2_5_vl": WINDOW | {"rope_parameters": YARN | {"mrope_section": [4, 6, 6]}},
    "qwen3_5": HYBRID,
    "qwen3_vl": ONE_LAYER | {"attention_bias": True, "tower": {"depth": 2}},
    "qwen3_vl_moe": ONE_LAYER | {"mlp_only_layers": [], "tower": {"depth": 1, "deepstack_visual_indexes": []}},
}
# These sections are read by code that another family's test has tried: Gemma's text is in `test_config_fields.py`.
TRIED_ELSEWHERE = {
    "gemma3": ["text_config"],
    "gemma4": ["text_config"],
    "gemma4_unified": ["text_config", PROCESSOR],
    "qwen3_5": ["vision_config", PROCESSOR],
    "qwen3_vl": [PROCESSOR],
    "qwen3_vl_moe": ["vision_config", PROCESSOR],
}


class SeeingSubject(Subject):
    more_values = MORE_VALUES | {"min_pixels": [16000], "max_pixels": [2000], "pad_token_id": [9]}
    no_plain_value = Subject.no_plain_value | {"vision_config", "audio_config"}  # transformers' own are of full size
    tried_elsewhere = ()

    def theirs(self):
        seeing = Seeing.load(self.folder)
        return seeing.logprobs(seeing.prompt(PICTURES), PICTURES), seeing.model

    def ours(self, plan):
        return served_logprobs(ThreadedRanks(plan), PICTURES)

    def served_plan(self):
        """None if images are refused, too."""
        plan = super().served_plan()
        return plan if plan and plan.vision else None

    def discover_fields(self):
        fields = super().discover_fields()
        config = tf.AutoConfig.from_pretrained(self.folder)
        if config.model_type == "qwen2_5_vl":  # its older configs have copies at the top
            fields[CONFIG,] |= config.text_config.to_diff_dict().keys() | {"rope_theta"}
        fields[CONFIG,].add("hidden_size")
        processor = Seeing.load(self.folder).processor
        fields[PROCESSOR,] = processor_fields(processor)
        if processor.size:
            fields[PROCESSOR, "size"] = set()
        return {path: keys for path, keys in fields.items() if set(path).isdisjoint(self.tried_elsewhere)}


@pytest.fixture(scope="module")
def shared_fields(tmp_path_factory):
    """What transformers asks of every model. To save time, most families try only those that they save."""
    folder = tmp_path_factory.mktemp("llama")
    save_tiny_model(folder, "llama", num_hidden_layers=1)
    return set().union(*Subject(folder).discover_fields().values()) - {"rope_scaling", "rope_theta", "head_dim"}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_changed_field_gives_transformers_result_or_a_problem(tmp_path, shared_fields, family):
    save_seeing_model(tmp_path, family, **FAMILIES[family])
    if "max_window_layers" in FAMILIES[family]:  # the list would hide the fields that it is derived from
        with editing_json(tmp_path) as config:
            del config["text_config"]["layer_types"]
    subject = SeeingSubject(tmp_path)
    subject.tried_elsewhere = TRIED_ELSEWHERE.get(family, ())
    assert_every_field_is_honoured_or_refused(subject, set() if family == "qwen2_5_vl" else shared_fields)


@pytest.mark.parametrize(
    ("family", "key"),
    [
        ("gemma4", "use_bidirectional_attention"),
        ("gemma4_edge", "pad_token_id"),
        ("gemma4_unified", "use_bidirectional_attention"),
    ],
)
def test_a_field_of_the_text_that_only_images_show(tmp_path, family, key):
    subject = SeeingSubject(save_seeing_model(tmp_path, family).folder)
    changes = [change for change in changes_in(subject, CONFIG, ["text_config"], {key}) if change.key == key]
    assert len(changes) > 1
    assert [fault for change in changes for fault in faults_in(subject, [change])] == []
