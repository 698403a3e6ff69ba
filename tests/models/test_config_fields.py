"""For every family, a change to any one field gives transformers' log-probabilities, or a problem.

The fields are those that transformers is seen to read, so one that a new release adds is tried too.
"""

import json
import re
from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import transformers as tf

from quantserve.models import architectures
from quantserve.models.describe.config import Config
from tests.support.checkpoints import editing_json
from tests.support.config_fields import (
    ABSENT,
    config_fields,
    other_values,
    processor_fields,
    recording_attributes,
    rope_fields,
)
from tests.support.threaded_ranks import ThreadedRanks, plan_for
from tests.support.tiny_models import (
    HYBRID,
    IMAGE_END,
    IMAGE_START,
    IMAGE_TOKEN,
    PATCH_SIZES,
    noise_image,
    random_tokens,
    save_tiny_model,
    true_logprobs,
)

pytestmark = pytest.mark.filterwarnings("ignore")

CONFIG, PROCESSOR = "config.json", "preprocessor_config.json"
AGREES, NO_TRUTH = "agrees", "transformers fails"
TOKENS = random_tokens(24)
IMAGE = noise_image(150, 90)
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
WINDOW = {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}
FEW_EXPERTS = {"num_local_experts": 4}
# Features are on, so that the fields that tune them matter.
DENSE = {
    "granite": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "llama": {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3},
    "mistral": {"sliding_window": 7, "rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0}},
    "qwen2": WINDOW | {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5, "truncate": True}},
    "qwen3": WINDOW | {"head_dim": 16, "tie_word_embeddings": True},
    "qwen2_5_vl": WINDOW | {"rope_parameters": YARN | {"mrope_section": [4, 6, 6]}},
    "qwen3_5": HYBRID,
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
FAMILIES = DENSE | WITH_EXPERTS
# For fields whose type does not tell what else they may hold.
MORE_VALUES = {
    "model_type": [*DENSE, "ministral", "gemma"],
    "architectures": [["LlamaForCausalLM"], ["MistralForCausalLM"]],
    "hidden_act": ["gelu", "swish", "relu"],
    "is_causal": [None],
    "attn_implementation": ["eager"],
    "layer_types": [["sliding_attention", "full_attention"], ["full_attention"] * 2],
    "per_layer_config": [{"1": {"rms_norm_eps": 0.5}}],
    "rope_scaling": [{"type": "linear", "factor": 3.0}, {"type": "linear", "factor": 3.0, "rope_theta": 50.0}],
    "rope_type": ["default", "linear", "dynamic", "proportional"],
    "type": ["default"],
    "partial_rotary_factor": [0.5],
    "attention_factor": [1.5],
    "original_max_position_embeddings": [32],
    "num_attention_heads": [2],
    "rotary_dim": [12],
    "min_pixels": [16000],
    "max_pixels": [2000],
}
READ_DIFFERENTLY = {"attention_bias", "mlp_bias", "head_dim", "layer_types", "sliding_window", "partial_rotary_factor"}
# These hold objects or name parts of other models. A made-up value only crashes transformers, which costs time.
NO_PLAIN_VALUE = {
    "attn_implementation",
    "experts_implementation",
    "fusion_config",
    "quantization_config",
    "transformers_weights",
    "auto_map",
    "decoder",
    "generator",
    "text_encoder",
    "text_config",
    "kv_sharing_modes",
    "number_of_conv_states",
    "return_dict",
    "vision_feature_select_strategy",
}


@dataclass
class Change:
    file: str
    path: list[str]
    key: str
    value: object

    def apply(self, settings):
        section = section_of(settings, self.path)
        if self.value is ABSENT:
            del section[self.key]
        else:
            section[self.key] = self.value

    def __str__(self):
        return f"{self.file}: {'.'.join([*self.path, self.key])} = {self.value}"


@dataclass
class Subject:
    folder: Path
    sees: bool

    def theirs(self):
        """Log-probabilities, the model, and the image processor."""
        auto_class = tf.AutoModelForImageTextToText if self.sees else tf.AutoModelForCausalLM
        model = auto_class.from_pretrained(self.folder, dtype=torch.float32).requires_grad_(False)
        if not self.sees:
            return true_logprobs(model, TOKENS), model, None
        processor = tf.Qwen2VLImageProcessorPil.from_pretrained(self.folder)
        pixels = processor(images=[IMAGE], return_tensors="pt")
        tokens = prompt_with_image(int(pixels["image_grid_thw"].prod()) // 4)
        is_image = torch.tensor([tokens]) == IMAGE_TOKEN
        return true_logprobs(model, tokens, mm_token_type_ids=is_image.int(), **pixels), model, processor

    def ours(self, plan):
        ranks = ThreadedRanks(plan)
        if not self.sees:
            return ranks.head(ranks.hidden(TOKENS, [len(TOKENS)]))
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

    @contextmanager
    def changed(self, changes):
        originals = {file: (self.folder / file).read_text() for file in {change.file for change in changes}}
        for change in changes:
            with editing_json(self.folder, change.file) as settings:
                change.apply(settings)
        yield
        for file, text in originals.items():
            (self.folder / file).write_text(text)

    def served_plan(self):
        """None if the checkpoint is refused, or images are."""
        plan = plan_for(self.folder)
        return None if plan.problems or (self.sees and plan.vision is None) else plan

    def compare(self, plan):
        """AGREES, NO_TRUTH, or how we differ."""
        try:
            truth = self.theirs()[0]
        except Exception:
            return NO_TRUTH
        ours = self.ours(plan)
        if ours.shape != truth.shape:
            return f"{len(ours)} tokens instead of {len(truth)}"
        error = float((ours - truth).abs().max())
        return AGREES if error < 2e-3 else f"off by {error:.2g}"


def prompt_with_image(image_tokens):
    return [IMAGE_START, *[IMAGE_TOKEN] * image_tokens, IMAGE_END, *TOKENS[:8]]


def save_subject(folder, family):
    save_tiny_model(folder, family, **FAMILIES[family])
    if "max_window_layers" in FAMILIES[family]:  # the list would hide the fields that it is derived from
        config = json.loads((folder / CONFIG).read_text())
        del config.get("text_config", config)["layer_types"]
        (folder / CONFIG).write_text(json.dumps(config))
    if family in PATCH_SIZES:
        size = {"shortest_edge": 3000, "longest_edge": 12000}
        processor = tf.Qwen2VLImageProcessorPil(patch_size=PATCH_SIZES[family], size=size, image_mean=[0.4, 0.5, 0.6])
        processor.save_pretrained(folder)
    return Subject(folder, family in PATCH_SIZES)


def discover_fields(subject):
    """The keys to try, by the file and the path of the section that they stand in."""
    with recording_attributes() as asked:
        _, model, processor = subject.theirs()
    configs = {(CONFIG,): model.config}
    configs |= {(CONFIG, name): getattr(model.config, name) for name in model.config.sub_configs}
    fields = {path: config_fields(config, asked) for path, config in configs.items()}
    for path, config in configs.items():
        if hasattr(config, "rope_parameters"):
            fields[*path, "rope_parameters"] = rope_fields(config.rope_parameters["rope_type"])
    if processor:
        fields[CONFIG,] |= model.config.text_config.to_diff_dict().keys() | {"rope_theta"}  # older configs have copies
        fields[PROCESSOR,] = processor_fields(processor)
        fields[PROCESSOR, "size"] = set()
    return fields


def section_of(settings, path):
    for name in path:
        settings = settings[name]
    return settings


def changes_in(subject, file, path, keys):
    section = section_of(json.loads((subject.folder / file).read_text()), path)
    for key in sorted(keys | section.keys()):
        values = MORE_VALUES.get(key, [])
        if key not in NO_PLAIN_VALUE and not key.startswith(("base_model_", "sub_configs")):
            values = values + other_values(section.get(key, ABSENT))
        for value in values:
            yield Change(file, path, key, value)


def description(plan):
    """Equal for two plans that compute the same."""
    return re.sub(r"0x\w+", "", repr(plan.model))


def transformers_takes_the_config(subject):
    try:
        tf.AutoConfig.from_pretrained(subject.folder)
    except Exception:
        return False
    return True


def is_likely_to_crash(change):
    """transformers checks the types of a config's fields when it reads it, but not of these."""
    if change.key == "is_causal":
        return True
    return change.value is None and (change.file == PROCESSOR or "rope_parameters" in change.path)


def batches_of(subject, changes):
    """Loading is slow, so the changes that we take no notice of are tried together, one for each key."""
    unchanged = description(subject.served_plan())
    noticed, unnoticed, seen = [], defaultdict(list), Counter()
    for change in changes:
        with subject.changed([change]):
            plan = subject.served_plan()
            if plan is None or not transformers_takes_the_config(subject):
                continue
        if description(plan) == unchanged and not is_likely_to_crash(change):
            unnoticed[seen[change.key]].append(change)
            seen[change.key] += 1
        else:
            noticed.append([change])
    return [*noticed, *unnoticed.values()]


def faults_in(subject, batch):
    """A batch that does not agree is halved, down to single changes."""
    with subject.changed(batch):
        plan = subject.served_plan()
        outcome = subject.compare(plan) if plan else NO_TRUTH
    if outcome == AGREES:
        return []
    if len(batch) == 1:
        return [] if outcome == NO_TRUTH else [f"{batch[0]}: {outcome}"]
    half = len(batch) // 2
    return faults_in(subject, batch[:half]) + faults_in(subject, batch[half:])


@pytest.fixture(scope="module")
def shared_fields(tmp_path_factory):
    """What transformers asks of every model. To save time, a family with experts tries these only if it saves them."""
    fields = discover_fields(save_subject(tmp_path_factory.mktemp("llama"), "llama"))
    return set().union(*fields.values()) - READ_DIFFERENTLY


def test_every_architecture_is_tried():
    tried = {architectures.find_architecture(Config({"model_type": family})).__file__ for family in FAMILIES}
    assert set(map(str, Path(architectures.__path__[0]).glob("[a-z]*.py"))) == tried


@pytest.mark.parametrize("family", FAMILIES)
def test_a_changed_field_gives_transformers_result_or_a_problem(tmp_path, monkeypatch, shared_fields, family):
    monkeypatch.setattr(tf.PreTrainedConfig, "__repr__", object.__repr__)  # each load would spell it out for the log
    subject = save_subject(tmp_path, family)
    assert subject.compare(subject.served_plan()) == AGREES
    fields = discover_fields(subject)
    assert {"is_causal", "rms_norm_eps", "rope_scaling"} <= set().union(*fields.values()), (
        "the discovery no longer works"
    )

    wrong = []
    for (file, *path), keys in fields.items():
        untried = keys - shared_fields if family in WITH_EXPERTS else keys
        for batch in batches_of(subject, changes_in(subject, file, path, untried)):
            wrong += faults_in(subject, batch)
    assert not wrong, "Served, but not as transformers computes it:\n" + "\n".join(wrong)
