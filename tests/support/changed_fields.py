"""Change each field of a checkpoint's config in turn, and compare what we then serve with transformers."""

import functools
import json
import re
from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import transformers as tf

import quantserve
from quantserve.options import make_options
from quantserve.plan import make_plan
from tests.support.checkpoints import editing_json
from tests.support.config_fields import (
    ABSENT,
    config_fields,
    other_values,
    recording_attributes,
    rope_fields,
)
from tests.support.threaded_ranks import ThreadedRanks
from tests.support.tiny_models import (
    auto_class,
    random_tokens,
    save_tiny_model,
    true_logprobs,
)

CONFIG = "config.json"
AGREES, NO_TRUTH = "agrees", "transformers fails"
TOKENS = random_tokens(24)
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 128}
WINDOW = {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}
# For fields whose type does not tell what else they may hold.
MORE_VALUES = {
    "model_type": ["llama", "mistral", "ministral", "qwen2", "qwen3", "gemma"],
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
}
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
    """A tiny checkpoint that reads text."""

    folder: Path
    more_values = MORE_VALUES
    no_plain_value = NO_PLAIN_VALUE

    @functools.cached_property
    def _options(self):
        return make_options(str(self.folder))

    def theirs(self):
        """Log-probabilities, and the model."""
        model_type = json.loads((self.folder / CONFIG).read_text()).get("model_type")
        model = auto_class(model_type).from_pretrained(self.folder, dtype=torch.float32).requires_grad_(False)
        return true_logprobs(model, TOKENS), model

    def ours(self, plan):
        ranks = ThreadedRanks(plan)
        return ranks.head(ranks.hidden(TOKENS, [len(TOKENS)]))

    def served_plan(self):
        """None if the checkpoint is refused."""
        plan = make_plan(self._options)
        return None if plan.problems else plan

    def discover_fields(self):
        """The keys to try, by the file and the path of the section that they stand in."""
        with recording_attributes() as asked:
            model = self.theirs()[1]
        configs = {(CONFIG,): model.config}
        configs |= {(CONFIG, name): getattr(model.config, name) for name in model.config.sub_configs}
        fields = {path: config_fields(config, asked) for path, config in configs.items() if config}
        for path, config in configs.items():
            rope = getattr(config, "rope_parameters", None) or {}
            if "rope_type" in rope:
                fields[*path, "rope_parameters"] = rope_fields(rope["rope_type"])
            for layer_type, own in rope.items():
                if isinstance(own, dict):
                    fields[*path, "rope_parameters", layer_type] = rope_fields(own["rope_type"])
        return fields

    @contextmanager
    def changed(self, changes):
        originals = {file: (self.folder / file).read_text() for file in {change.file for change in changes}}
        for file, text in originals.items():
            settings = json.loads(text)
            for change in changes:
                if change.file == file:
                    change.apply(settings)
            (self.folder / file).write_text(json.dumps(settings))
        yield
        for file, text in originals.items():
            (self.folder / file).write_text(text)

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


def save_for_changes(folder, kind, settings):
    save_tiny_model(folder, kind, **settings)
    if "max_window_layers" in settings:  # the list would hide the fields that it is derived from
        with editing_json(folder) as config:
            del config.get("text_config", config)["layer_types"]


def section_of(settings, path):
    for name in path:
        settings = settings[name]
    return settings


def changes_in(subject, file, path, keys):
    section = section_of(json.loads((subject.folder / file).read_text()), path)
    for key in sorted(keys | section.keys()):
        values = subject.more_values.get(key, [])
        if key not in subject.no_plain_value and not key.startswith(("base_model_", "sub_configs")):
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
    return change.value is None and (change.file != CONFIG or "rope_parameters" in change.path)


@functools.cache
def words_in_our_source():
    """A key that our source never quotes is not planned by itself. If we do read it, its batch is still compared."""
    package = Path(quantserve.__file__).parent
    files = [file for part in ("checkpoint", "formats", "models", "plan") for file in (package / part).rglob("*.py")]
    return {word for file in files for word in re.findall(r'"(\w+)"', file.read_text())}


def faults_among(subject, changes):
    """Loading is slow, so the changes that we take no notice of are tried together, one for each key."""
    usual = subject.served_plan()
    unchanged = description(usual)
    faults, batches, seen = [], defaultdict(list), Counter()
    for change in changes:
        with subject.changed([change]):
            may_be_read = change.key in words_in_our_source() or is_likely_to_crash(change)
            plan = subject.served_plan() if may_be_read else usual
            if plan is None or not transformers_takes_the_config(subject):
                continue
            if is_likely_to_crash(change) or (plan is not usual and description(plan) != unchanged):
                faults += faults_of(change, subject.compare(plan))
                continue
        batches[seen[change.key]].append(change)
        seen[change.key] += 1
    return faults + [fault for batch in batches.values() for fault in faults_in(subject, batch)]


def faults_of(change, outcome):
    return [] if outcome in (AGREES, NO_TRUTH) else [f"{change}: {outcome}"]


def faults_in(subject, batch):
    """A batch that does not agree is halved, down to single changes."""
    with subject.changed(batch):
        plan = subject.served_plan()
        outcome = subject.compare(plan) if plan else NO_TRUTH
    if outcome == AGREES:
        return []
    if len(batch) == 1:
        return faults_of(batch[0], outcome)
    half = len(batch) // 2
    return faults_in(subject, batch[:half]) + faults_in(subject, batch[half:])


def assert_every_field_is_honoured_or_refused(subject, leave_out=frozenset()):
    """Of the keys to `leave_out`, only those that the files hold are tried."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tf.PreTrainedConfig, "__repr__", object.__repr__)  # each load would spell it out for the log
        patch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # threads only slow so small a load
        assert subject.compare(subject.served_plan()) == AGREES
        fields = subject.discover_fields()
        assert {"is_causal", "hidden_size", "rope_scaling"} <= set().union(*fields.values()), "the discovery broke"
        wrong = []
        for (file, *path), keys in fields.items():
            wrong += faults_among(subject, changes_in(subject, file, path, keys - leave_out))
    assert not wrong, "Served, but not as transformers computes it:\n" + "\n".join(wrong)
