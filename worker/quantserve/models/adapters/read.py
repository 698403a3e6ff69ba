"""Match an adapter's tensors to its base's modules. One that is left over would be served as the base, in silence."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from quantserve.checkpoint import Checkpoint, TensorInfo
from quantserve.checkpoint.tensors import FLOATS
from quantserve.errors import CheckpointError, Problem
from quantserve.models.adapters.peft_config import MERGE, PeftConfig, read_peft_config
from quantserve.models.adapters.spec import AdapterSpec, Change
from quantserve.models.adapters.targets import EMBEDDING, HEAD, Target, key_of, key_of_view, targets_of
from quantserve.models.describe.model import ModelSpec
from quantserve.models.describe.tensors import Matrix, matrices_of

# Trainers' wrappers, and the name that PEFT gives an adapter while it is loaded.
_WRAPPERS = re.compile(
    r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|modules_to_save|default)\."
)
_FIELDS = {
    "lora_A.weight": "a",
    "lora_B.weight": "b",
    "lora_B.bias": "b_bias",
    "lora_embedding_A": "a",
    "lora_embedding_B": "b",
    "lora_magnitude_vector.weight": "magnitude",
    "lora_magnitude_vector": "magnitude",
    "base_layer.weight": "weight",
    "base_layer.bias": "bias",
    "weight": "weight",
    "bias": "bias",
}
_TOWER = re.compile(r"(visual|vision_\w+|audio_\w+|multi_modal_projector|embed_vision|embed_audio)\.")

Tensors = dict[str, TensorInfo]  # one module's, by the fields of `Change`


def read_adapter(checkpoint: Checkpoint, model: ModelSpec) -> AdapterSpec:
    """Raises CheckpointError with all that stands in its way."""
    config = read_peft_config(checkpoint.config)
    if checkpoint.problems:
        raise CheckpointError(checkpoint.problems)
    matcher = _Matcher(checkpoint, config, model)
    changes = {}
    problems = []
    modules = _by_module(checkpoint.tensors)
    for module, tensors in modules.items():
        key = key_of(module)
        if _TOWER.match(key) and model.vision is None:  # no picture is read, so it changes nothing
            continue
        if problem := next(matcher.faults(module, tensors), None):
            problems.append(problem)
        elif key in changes:
            problems.append(Problem("unexpected_tensor", f"It has {key} under two names. Save it again with PEFT."))
        else:
            changes[key] = Change(**tensors, scale=config.scale_of(module))
    if problems := problems or list(matcher.gaps(changes, modules)):
        raise CheckpointError(problems)
    if model.tied:
        _share_tied_weight(changes, checkpoint)
    return AdapterSpec(checkpoint=checkpoint, changes=changes)


def _by_module(tensors: Mapping[str, TensorInfo]) -> dict[str, Tensors]:
    """Modules have the names that PEFT's patterns are matched against."""
    modules: dict[str, Tensors] = defaultdict(dict)
    for stored, info in tensors.items():
        name = _WRAPPERS.sub("", stored).removesuffix(".default").removeprefix("base_model.model.")
        if ".original_module." in name:  # the base's, beside its replacement
            continue
        ending = next((ending for ending in _FIELDS if name.endswith(f".{ending}")), None)
        if ending is None:
            raise CheckpointError.of("unsupported_adapter", f"{stored!r:.200} is no tensor of a LoRA. {MERGE}")
        modules[name.removesuffix(f".{ending}")][_FIELDS[ending]] = info
    return modules


def _share_tied_weight(changes: dict[str, Change], checkpoint: Checkpoint) -> None:
    """PEFT loads a saved base layer into the one matrix of a tied model. `modules_to_save` unties it."""
    for key, twin in (EMBEDDING, HEAD), (HEAD, EMBEDDING):
        is_saved = any(name.endswith(f"{key}.base_layer.weight") for name in checkpoint.tensors)
        other = changes.get(twin, Change())
        if is_saved and other.weight is None:
            changes[twin] = replace(other, weight=changes[key].weight)


class _Matcher:
    def __init__(self, checkpoint: Checkpoint, config: PeftConfig, model: ModelSpec) -> None:
        self._config = config
        self._model = model
        self._targets = targets_of(model)
        base = checkpoint.config.get("base_model_name_or_path")
        self._use_its_base = f"Serve it on the model that it was trained on{f', {base!r:.200}' if base else ''}."

    def faults(self, module: str, tensors: Tensors) -> Iterator[Problem]:
        key = key_of(module)
        target = self._targets.get(key)
        if target is None:
            yield self._no_target(key)
            return
        if ("a" in tensors) != ("b" in tensors) or ("a" not in tensors and tensors.keys() & {"magnitude", "b_bias"}):
            yield Problem("missing_tensor", f"{key} lacks lora_A or lora_B. Save or download the adapter again.")
        if lacking := _lacking(key, target, tensors):
            yield Problem("unsupported_adapter", f"{key} has {lacking}, which quantserve does not apply. {MERGE}")
        rank = self._config.rank_of(module)
        for field, info in tensors.items():
            if info.dtype not in FLOATS:
                yield Problem("unsupported_adapter", f"{key} has a tensor of {info.dtype}. Save the adapter as floats.")
            if field == "a" and info.shape[:1] != (rank,):
                remedy = "Use the config that PEFT saved with these weights."
                yield Problem(
                    "invalid_config", f"{key} is {info}, but adapter_config.json gives it rank {rank}. {remedy}"
                )
            wanted = _shapes(key, target, rank)[field]
            if tuple(info.shape) != wanted:
                yield self._wrong_shape(key, tuple(info.shape), wanted)

    def gaps(self, changes: Mapping[str, Change], modules: Iterable[str]) -> Iterator[Problem]:
        """What the config promises and the file lacks. An adapter of a shallower model has no wrong shape."""
        if not changes:
            yield Problem("adapter_mismatch", f"It changes no module that is served. {self._use_its_base}")
            return
        # Layers had this before their keys in the class that was trained.
        prefix = next(
            (module.removesuffix(key_of(module)) for module in modules if key_of(module).startswith("layers.")), ""
        )
        for key, target in self._targets.items():
            change = changes.get(key, Change())
            module = key if key == HEAD else prefix + key
            if self._config.replaces(module):
                is_whole = change.weight is not None
            elif change.rank:
                is_whole = (change.magnitude is not None) == self._config.use_dora
            else:
                is_linear = isinstance(target.view, Matrix) and key not in (EMBEDDING, HEAD)
                is_whole = not (is_linear and self._config.surely_adapts(module))
            if not is_whole:
                message = f"Its tensors for {key} are not those that its config promises: its base has fewer layers, "
                yield Problem("adapter_mismatch", f"{message}or it was saved in part. {self._use_its_base}")

    def _no_target(self, key: str) -> Problem:
        if _TOWER.match(key):
            message = "It changes the vision tower, which takes no adapter. Pass --language-model-only, or merge it."
            return Problem("unsupported_adapter", message)
        is_known = re.search(r"\.experts\b|norm(_\d+)?$", key) or any(
            key_of_view(matrix) == key for matrix in matrices_of((self._model.layers, self._model.layer_embeddings))
        )
        if is_known:
            return Problem("unsupported_adapter", f"It changes {key!r:.200}, which takes no adapter. {MERGE}")
        return Problem("adapter_mismatch", f"The model has no module {key!r:.200}. {self._use_its_base}")

    def _wrong_shape(self, key: str, found: tuple[int, ...], wanted: tuple[float, ...]) -> Problem:
        message = f"{key} has a tensor of {list(found)} where the model needs {list(wanted)}."
        differing = [theirs for ours, theirs in zip(found, wanted, strict=False) if ours != theirs]
        if key in (EMBEDDING, HEAD) and differing == [self._model.vocab_size]:
            return Problem("adapter_mismatch", f"{message} If its vocabulary was resized for training: {MERGE}")
        return Problem("adapter_mismatch", f"{message} {self._use_its_base}")


def _lacking(key: str, target: Target, tensors: Tensors) -> str | None:
    view = target.view
    if not isinstance(view, Matrix):
        return None if tensors.keys() == {"weight"} else "more than a norm's weight"
    if key == EMBEDDING and tensors.keys() - {"a", "b", "weight"}:
        return "DoRA or a bias on an embedding"
    if "magnitude" in tensors and (view.stored.hadamard_size or view.stored.has_low_rank):
        return "DoRA over a weight with a rotation or an adaptor of its own"
    return None


def _shapes(key: str, target: Target, rank: float) -> dict[str, tuple[float, ...]]:
    outputs, inputs = target.shape[0], target.shape[-1]
    if key == EMBEDDING:
        outputs, inputs = inputs, outputs
    vectors = dict.fromkeys(("b_bias", "magnitude", "bias"), (outputs,))
    return {"a": (rank, inputs), "b": (outputs, rank), "weight": target.shape, **vectors}
