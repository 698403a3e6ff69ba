"""Whether a model embeds or reranks, and how: from its sentence-transformers files, or else its class and the flags."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from quantserve.checkpoint import Checkpoint
from quantserve.checkpoint.files import MAX_JSON_BYTES
from quantserve.errors import CheckpointError
from quantserve.models.describe.config import Config
from quantserve.models.pooling.spec import MODES

Task = Literal["embed", "rerank"]

_UNSUPPORTED = "unsupported_module"
_CHAINS: tuple[list[str], ...] = (
    ["Pooling"],
    ["Pooling", "Normalize"],
    ["LogitScore"],
    [],
)  # what may follow the Transformer
_MODE_FLAGS = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
_TRANSFORMER_FILES = [f"sentence_{family}_config.json" for family in ("bert", "roberta", "xlm-roberta")]
_TRANSFORMER_KEYS = (
    *("max_seq_length", "do_lower_case", "transformer_task", "modality_config", "processing_kwargs"),
    *("module_output_name", "unpad_inputs", "backend"),  # these three change no result
)
_ACTIVATIONS = {"Sigmoid": True, "Identity": False}
_ANSWERS = ["no", "yes"]


@dataclass(frozen=True, kw_only=True)
class PoolingSettings:
    task: Task
    max_length: int | None = None
    lower_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)  # by name
    default_prompt: str = ""

    # Of an embedder.
    modes: tuple[str, ...] = ()  # empty if no file says
    pools_prompt: bool = True
    normalize: bool = False
    dimensions: int | None = None

    # Of a reranker.
    answers: tuple[int | str, ...] = ()  # a language model's tokens for yes and perhaps no. A classifier has none
    sigmoid: bool = True
    add_generation_prompt: bool = False


def read_pooling(
    checkpoint: Checkpoint, config: Config, *, is_encoder: bool, runner: str, convert: str
) -> PoolingSettings | None:
    """None for a model that generates. Bad values end in the problems of `config`."""
    if runner == "generate":
        return None
    files = _Files(checkpoint, config)
    modules = files.modules()
    classifies = any(name.endswith("ForSequenceClassification") for name in config.items("architectures", str, []))
    # Most decoders that classify are reward models, and no rerankers.
    may_rerank = is_encoder or modules or runner == "pooling" or config.values.get("model_type") == "qwen3"
    if convert in ("embed", "classify"):
        embeds = convert == "embed"
    elif "Pooling" in modules:
        embeds = True
    elif "LogitScore" in modules or (classifies and may_rerank):
        embeds = False
    elif is_encoder or modules or runner == "pooling":
        embeds = True
    else:
        return None

    common = _read_common(files, "embed" if embeds else "rerank", has_modules=bool(modules))
    if embeds:
        return _read_embedder(common, files, modules, is_encoder=is_encoder)
    if not is_encoder and (not classifies or config.has("classifier_from_token")):
        common = replace(common, answers=_read_answers(files, config, modules))
    elif (labels := len(config.section("id2label").values) or config.size("num_labels", 2)) != 1:
        message = f"This model has {labels} labels, but a reranker has one. Choose another, or use --convert embed."
        raise CheckpointError.of("unsupported_architecture", message)
    return replace(common, sigmoid=_has_sigmoid(files.model, config))


class _Files:
    def __init__(self, checkpoint: Checkpoint, config: Config) -> None:
        self._files = None if checkpoint.gguf_keys else checkpoint.files  # what lies beside one may be another model's
        self._problems = config.problems
        self.model = Config({})  # config_sentence_transformers.json, which counts only beside modules.json

    def read(self, *names: str, required: bool = False) -> Config:
        """The first of these that is there."""
        for name in names:
            if self._files and (values := self._files.read_json(name)) is not None:
                return Config(values, name, problems=self._problems)
        if required:
            message = f"modules.json names {names[0]}, which is missing. Download or copy the whole model again."
            raise CheckpointError.of("invalid_config", message)
        return Config({}, names[0], problems=self._problems)

    def modules(self) -> dict[str, str]:
        """Each one's folder, by its class."""
        if self._files is None or (size := self._files.size("modules.json")) is None:
            return {}
        try:
            entries = json.loads(self._files.read("modules.json", 0, min(size, MAX_JSON_BYTES)))
            modules = [(_class_name(entry["type"]), entry["path"].strip("/")) for entry in entries]
        except (ValueError, RecursionError, TypeError, KeyError, AttributeError):
            message = "modules.json is not a list of modules, each with a type and a path. Download it again."
            raise CheckpointError.of("invalid_config", message) from None
        names = [name for name, _ in modules]
        if modules[:1] != [("Transformer", "")] or names[1:] not in _CHAINS:
            raise CheckpointError.of(
                _UNSUPPORTED,
                f"modules.json lists {', '.join(names)!r:.200}. quantserve applies a Transformer in the top folder, "
                "and then Pooling with or without Normalize, or LogitScore. Choose another model.",
            )
        if any(".." in folder.split("/") for _, folder in modules):
            raise CheckpointError.of("invalid_config", "modules.json names a folder outside the model's. Correct it.")
        self.model = self.read("config_sentence_transformers.json")
        return dict(modules)


def _class_name(path: str) -> str:
    """A class of the checkpoint's own keeps its whole path, so it matches none of ours."""
    return path.rpartition(".")[2] if path.startswith("sentence_transformers.") else path


def _read_common(files: _Files, task: Task, *, has_modules: bool) -> PoolingSettings:
    transformer = files.read(*_TRANSFORMER_FILES) if has_modules else Config({})
    for key, value in transformer.values.items():
        if value and key not in _TRANSFORMER_KEYS:
            transformer.refuse(key, "quantserve does not apply that setting. Choose another model", _UNSUPPORTED)
    if task == "embed" and transformer.section("modality_config").has("message"):
        why = "quantserve puts no chat template around a text to embed. Choose another model"
        transformer.refuse("modality_config", why, _UNSUPPORTED)
    processing = transformer.section("processing_kwargs")
    template = processing.section("chat_template")
    if any(processing.without("chat_template").values.values()) or template.without("add_generation_prompt").values:
        why = "quantserve applies only add_generation_prompt. Choose another model"
        transformer.refuse("processing_kwargs", why, _UNSUPPORTED)

    prompts = {name: text or "" for name, text in files.model.section("prompts").values.items()}
    files.model.require(all(isinstance(text, str) for text in prompts.values()), "prompts", "texts by name")
    default: Any = files.model.values.get("default_prompt_name")
    files.model.require(default in (None, *prompts), "default_prompt_name", "the name of one of its prompts")
    return PoolingSettings(
        task=task,
        max_length=transformer.size("max_seq_length") if transformer.has("max_seq_length") else _longest(files),
        lower_case=transformer.flag("do_lower_case"),
        prompts=prompts,
        default_prompt=prompts.get(str(default), ""),
        add_generation_prompt=template.flag("add_generation_prompt"),
    )


def _longest(files: _Files) -> int | None:
    length = files.read("tokenizer_config.json").values.get("model_max_length")
    return length if type(length) is int and length > 1 else None


def _read_embedder(
    common: PoolingSettings, files: _Files, modules: Mapping[str, str], *, is_encoder: bool
) -> PoolingSettings:
    if "Pooling" not in modules:  # an encoder as sentence-transformers takes it, and a decoder as vLLM does
        return replace(common, normalize=not is_encoder)
    pooling = files.read(f"{modules['Pooling']}/config.json", required=True)
    named = pooling.values.get("pooling_mode")
    if named is None:
        flagged = [mode for mode, flag in zip(MODES, _MODE_FLAGS, strict=True) if pooling.flag(f"pooling_mode_{flag}")]
        named = flagged or "mean"
    modes = tuple(named) if isinstance(named, list) else (named,)
    if not modes or not all(mode in MODES for mode in modes):
        pooling.refuse("pooling_mode", f"quantserve pools only by {', '.join(MODES)}. Choose another model")
        modes = ("mean",)
    return replace(
        common,
        modes=modes,
        pools_prompt=pooling.flag("include_prompt", True),
        normalize="Normalize" in modules,
        dimensions=files.model.size("truncate_dim") if files.model.has("truncate_dim") else None,
    )


def _read_answers(files: _Files, config: Config, modules: Mapping[str, str]) -> tuple[int | str, ...]:
    if "LogitScore" in modules:
        score = files.read(f"{modules['LogitScore']}/config.json", required=True)
        against = (score.size("false_token_id", least=0),) if score.has("false_token_id") else ()
        return score.size("true_token_id", least=0), *against
    words = config.items("classifier_from_token", str, _ANSWERS)  # vLLM's key
    config.require(len(words) == 2, "classifier_from_token", f"two tokens, such as {json.dumps(_ANSWERS)}")
    return tuple(reversed(words))


def _has_sigmoid(model: Config, config: Config) -> bool:
    """Each release of sentence-transformers has kept the activation in another place."""
    places = (
        (model, "activation_fn"),
        (config.section("sentence_transformers"), "activation_fn"),
        (config, "sbert_ce_default_activation_function"),
    )
    for place, key in places:
        if place.has(key):
            name = str(place.values[key]).rpartition(".")[2]
            if name not in _ACTIVATIONS:
                place.refuse(key, "quantserve applies only Sigmoid and Identity. Choose another model", _UNSUPPORTED)
            return _ACTIVATIONS.get(name, True)
    return True
