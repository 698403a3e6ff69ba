"""For every family, a change to any one field gives transformers' log-probabilities, or a problem.

The fields are those that transformers is seen to read, so one that a new release adds is tried too.
"""

from pathlib import Path

import pytest

from quantserve.models import architectures
from quantserve.models.describe.config import Config
from tests.models.test_vision_config_fields import FAMILIES as SEEING_FAMILIES
from tests.support.changed_fields import (
    CONFIG,
    WINDOW,
    YARN,
    Subject,
    assert_every_field_is_honoured_or_refused,
    save_for_changes,
)
from tests.support.pooling import ENCODERS
from tests.support.tiny_models import TEXT_FAMILIES, WRAPPERS

pytestmark = pytest.mark.filterwarnings("ignore")

LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FEW_EXPERTS = {"num_local_experts": 4}
# Features are on, so that the fields that tune them matter.
DENSE = {
    "granite": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "llama": {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3},
    "mistral": {"sliding_window": 7, "rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0}},
    "qwen2": WINDOW | {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5, "truncate": True}},
    "qwen3": WINDOW | {"head_dim": 16, "tie_word_embeddings": True},
}
WITH_EXPERTS = {
    "glm4_moe": {"n_routed_experts": 8, "num_experts_per_tok": 2},
    "granitemoe": FEW_EXPERTS | {"attention_bias": True, "tie_word_embeddings": True},
    "minimax_m2": FEW_EXPERTS,
    "mixtral": FEW_EXPERTS | {"sliding_window": 7},
    "qwen3_5_moe_text": {"num_experts": 4},  # its tower and wrapper are read by Qwen3.5's code
    "qwen3_moe": {"num_experts": 4, "use_sliding_window": True, "sliding_window": 7, "decoder_sparse_step": 2},
    "qwen3_next": {"num_experts": 4, "mlp_only_layers": [1]},
}
OTHERS = {
    "deepseek_v3": {"attention_bias": True},
    "gemma3_text": {"attention_bias": True},
    "gemma4_edge": {},
    "gemma4_moe": {"num_experts": 4},
    "gpt_oss": FEW_EXPERTS,
    "kimi_k25": {"num_hidden_layers": 1},
    "ministral3": {"sliding_window": 7},
    "mistral3": {"num_hidden_layers": 1},
    "mistral4": {"num_hidden_layers": 1, "first_k_dense_replace": 0},
    "nemotron3": {"n_routed_experts": 4, "mlp_bias": True, "use_bias": True},
    "phi3": {"sliding_window": 7, "original_max_position_embeddings": 16},
}
FAMILIES = DENSE | WITH_EXPERTS | OTHERS
READ_DIFFERENTLY = {"attention_bias", "mlp_bias", "head_dim", "layer_types", "sliding_window", "partial_rotary_factor"}


class Wrapper(Subject):
    no_plain_value = Subject.no_plain_value | {"vision_config"}  # without it transformers builds a tower of full size

    def discover_fields(self):
        """The language model is tried on its own, and the tower is never run."""
        return {(CONFIG,): super().discover_fields()[CONFIG,] | {"hidden_size", "is_causal", "rope_scaling"}}


def save_subject(folder, family):
    save_for_changes(folder, family, FAMILIES[family])
    return Wrapper(folder) if family in WRAPPERS else Subject(folder)


@pytest.fixture(scope="module")
def shared_fields(tmp_path_factory):
    """What transformers asks of every model. To save time, most families try these only if they save them."""
    fields = save_subject(tmp_path_factory.mktemp("llama"), "llama").discover_fields()
    return set().union(*fields.values()) - READ_DIFFERENTLY


def test_every_architecture_is_tried():
    model_types = [TEXT_FAMILIES[kind][0] if kind in TEXT_FAMILIES else kind for kind in FAMILIES | SEEING_FAMILIES]
    model_types += ENCODERS  # in tests/pooling
    tried = {architectures.find_architecture(Config({"model_type": each})).__file__ for each in model_types}
    assert set(map(str, Path(architectures.__path__[0]).glob("[a-z]*.py"))) == tried


@pytest.mark.parametrize("family", FAMILIES)
def test_a_changed_field_gives_transformers_result_or_a_problem(tmp_path, shared_fields, family):
    leave_out = set() if family in DENSE else shared_fields
    assert_every_field_is_honoured_or_refused(save_subject(tmp_path, family), leave_out)
