"""What a format uses to recognize one module's tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from quantserve.checkpoint import Checkpoint, TensorInfo
from quantserve.checkpoint.gguf.stored_model import CONVERT_AGAIN
from quantserve.errors import CheckpointError

USE_ANOTHER = "Use another checkpoint of the model, or its unquantized one with --quantization."
_SAMPLED_MODULES = 3
# These say only how activations were rounded, so any module is right without them.
_ABOUT_ACTIVATIONS = {
    "act_scale",
    "activation_scale",
    "input_global_scale",
    "input_scale",
    "input_zero_point",
    "output_scale",
    "output_zero_point",
}


class Module:
    """A matrix's tensors, by the rest of their names. It notes which of them a format has claimed."""

    def __init__(
        self, checkpoint: Checkpoint, name: str, shape: tuple[int, int], tensors: dict[str, TensorInfo] | None = None
    ) -> None:
        """`tensors` is for a slice of fused tensors, which has none under its own name, `fused.index`."""
        self.checkpoint = checkpoint
        self.name = name
        self.name_in_settings = name if tensors is None else name.rpartition(".")[0]
        self.shape = shape
        self.settings = checkpoint.quantization
        self.method: str | None = self.settings.get("quant_method")
        self.tensors = checkpoint.under(name) if tensors is None else tensors
        self.claimed = _ABOUT_ACTIVATIONS & self.tensors.keys()

    def __contains__(self, suffix: str) -> bool:
        return suffix in self.tensors

    def dtype_of(self, suffix: str) -> str | None:
        return self.tensors[suffix].dtype if suffix in self else None

    def claim(self, suffix: str, dtypes: Sequence[str], *shapes: tuple[int, ...]) -> TensorInfo:
        """A tensor that must be there, with one of these types and, if any are given, one of these shapes."""
        if suffix not in self:
            message = (
                f"{self.name}.{suffix} is missing. The checkpoint is incomplete: download it again, or export it again."
            )
            raise CheckpointError.of("missing_tensor", message)
        info = self.tensors[suffix]
        if info.dtype not in dtypes:
            raise self.mismatch(suffix, " or ".join(dtypes))
        if shapes and info.shape not in shapes:
            raise self.mismatch(suffix, f"{info.dtype} {list(shapes[0])}")
        self.claimed.add(suffix)
        return info

    def claim_if_present(self, suffix: str, dtypes: Sequence[str], *shapes: tuple[int, ...]) -> TensorInfo | None:
        return self.claim(suffix, dtypes, *shapes) if suffix in self else None

    def mismatch(self, suffix: str, expected: str) -> CheckpointError:
        remedy = CONVERT_AGAIN if self.checkpoint.gguf_keys else "Check that config.json belongs to these weights."
        return CheckpointError.of(
            "shape_mismatch",
            f"{self.name}.{suffix} is {self.tensors[suffix]}, but a {self.shape[0]} x {self.shape[1]} matrix needs "
            f"{expected}. {remedy}",
        )

    def unsupported(self, what: str) -> CheckpointError:
        return CheckpointError.of("unsupported_format", f"{self.name} {what}, which is not supported. {USE_ANOTHER}")

    def summary(self, format: str, *, bits: int, group_size: int, group_bits: int) -> dict[str, Any]:
        """StoredWeight's fields, once every tensor is claimed. `group_bits` is what a kernel keeps for each group."""
        outputs, inputs = self.shape
        return {
            "checkpoint": self.checkpoint,
            "module": self.name,
            "shape": self.shape,
            "format": format,
            "tensors": frozenset(f"{self.name}.{suffix}" for suffix in self.claimed),
            "bits_per_weight": 8 * sum(self.tensors[suffix].nbytes for suffix in self.claimed) / (outputs * inputs),
            "resident_bits": bits + group_bits * ceil_div(inputs, group_size) / inputs,
            "group_size": group_size if group_size < inputs else 1,
        }


def a_few_modules(checkpoint: Checkpoint, suffix: str) -> list[str]:
    """Of the modules that have this tensor, those whose values are looked at before loading."""
    modules = [name.removesuffix(f".{suffix}") for name in checkpoint.tensors if name.endswith(f".{suffix}")]
    step = max(1, ceil_div(len(modules), _SAMPLED_MODULES))
    return modules[::step]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def matrix_shape(info: TensorInfo) -> tuple[int, int]:
    """(0, 0) unless it has two dimensions, so that the caller's check of the sizes refuses it."""
    if len(info.shape) != 2:
        return 0, 0
    return info.shape[0], info.shape[1]


def widened(bits: int, *, symmetric: bool = False) -> int:
    """The width of QuantWeight's codes for integers of this many bits. Kernels for 5 and 6 take no zero points."""
    if symmetric and bits in (5, 6):
        return bits
    return 4 if bits <= 4 else 8


def fitting_group_size(size: int, groups: int, declared: Any) -> int | None:
    """What cuts `size` into this many groups: the declared size if it does, since a last group may be short."""
    if groups == 1:
        return size
    if type(declared) is int and declared > 0 and ceil_div(size, declared) == groups:
        return declared
    if groups == 0 or size % groups:
        return None
    # 192 columns in two groups may be 96 + 96 or 128 + 64, so only a power of two is taken on trust.
    even_size = size // groups
    return even_size if even_size.bit_count() == 1 else None


def fitting_bits(count: int, words: int, declared: Any, choices: Sequence[int]) -> int | None:
    """The width at which `count` fields fill this many 32-bit words."""
    fits = [bits for bits in choices if ceil_div(count * bits, 32) == words]
    if declared in fits:
        return int(declared)
    return fits[0] if len(fits) == 1 else None


def section(settings: dict[str, Any], key: str) -> dict[str, Any]:
    """A nested object of the settings, empty if it is absent."""
    value = settings.get(key) or {}
    if not isinstance(value, dict):
        message = f"{key} in the quantization settings must be a JSON object. Correct config.json."
        raise CheckpointError.of("invalid_config", message)
    return value


def names(settings: dict[str, Any], key: str) -> list[str]:
    """A list of module names or patterns in the settings."""
    value = settings.get(key) or []
    return [str(item) for item in value] if isinstance(value, list) else [str(value)]
