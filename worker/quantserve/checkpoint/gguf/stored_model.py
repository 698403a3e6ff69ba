"""Typed reading of the keys under a GGUF file's architecture, which notes those that were read."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Mapping
from typing import Any

from quantserve.checkpoint.files import Files
from quantserve.checkpoint.shards import some_of
from quantserve.checkpoint.tensors import TensorInfo
from quantserve.errors import CheckpointError

CONVERT_AGAIN = "Download the file again, or convert the model again with llama.cpp's convert_hf_to_gguf.py."
USE_SAFETENSORS = "Use another GGUF file, or the model's safetensors checkpoint."

_MOST_BLOCKS = 1024
_MOST_FACTORS = 2048


class StoredModel:
    """Keys are named without the architecture's prefix. A default of None means that the key must be there."""

    def __init__(self, keys: Mapping[str, Any], tensors: Mapping[str, TensorInfo], files: Files) -> None:
        self.architecture: str = keys["general.architecture"]
        self.tensors = dict(tensors)
        prefix = f"{self.architecture}."
        self._keys = {key.removeprefix(prefix): value for key, value in keys.items() if key.startswith(prefix)}
        self._unread = set(self._keys)
        self._files = files
        self.blocks = self.size("block_count", most=_MOST_BLOCKS)
        self.depth = self.blocks - self.size("nextn_predict_layers", 0, least=0, most=self.blocks - 1)  # less MTP

    def has(self, key: str) -> bool:
        return key in self._keys

    def size(self, key: str, default: int | None = None, *, least: int = 1, most: int = 1 << 26) -> int:
        def valid(value: Any) -> bool:
            return type(value) is int and least <= value <= most

        return self._get(key, default, valid, f"one whole number from {least} to {most}")

    def number(self, key: str, default: float | None = None) -> float:
        def valid(value: Any) -> bool:
            return type(value) in (int, float) and 0 <= value < math.inf

        return float(self._get(key, default, valid, "a number that is not negative"))

    def flag(self, key: str, default: bool | None = None) -> bool:
        return self._get(key, default, lambda value: isinstance(value, bool), "true or false")

    def choice(self, key: str, supported: tuple[Any, ...], default: Any) -> Any:
        self._unread.discard(key)
        value = self._keys.get(key, default)
        if value not in supported:
            raise self.unsupported(key, f"quantserve computes only {' or '.join(map(repr, supported))}")
        return value

    def expect(self, key: str, value: Any) -> None:
        """A key that the family has no setting for may be absent, or have the value that the family assumes."""
        self.choice(key, (value,), value)

    def is_list(self, key: str) -> bool:
        return isinstance(self._keys.get(key), list)

    def by_layer(self, key: str) -> list[int]:
        """A whole number or a flag for each layer, from a list of them or from one for all."""
        self._unread.discard(key)
        values: list[Any] = self._keys[key] if self.is_list(key) else [self._keys.get(key)] * self.blocks
        if len(values) != self.blocks or not all(isinstance(value, int) and value >= 0 for value in values):
            raise self.invalid(key, f"a whole number or a flag for each of the {self.blocks} layers")
        return values[: self.depth]

    def same(self, key: str, values: list[int], default: int) -> int:
        """The one value that some layers have under this key. `default` is for no layers."""
        if len(set(values)) > 1:
            raise self.unsupported(key, "layers of one kind must have one value")
        return values[0] if values else default

    def ignore(self, *keys: str) -> None:
        """For keys that cannot change what the family computes."""
        self._unread.difference_update(keys)

    def in_any_layer(self, name: str) -> bool:
        """Whether there is a tensor of this name under `blk.N.`."""
        return any(f"blk.{number}.{name}" in self.tensors for number in range(self.depth))

    def tensor(self, name: str) -> TensorInfo:
        if name not in self.tensors:
            raise CheckpointError.of("missing_tensor", f"The GGUF file has no tensor {name}. {CONVERT_AGAIN}")
        return self.tensors[name]

    def rows(self, name: str) -> int:
        return self.tensor(name).shape[0]

    def take_factors(self, name: str) -> list[float]:
        """The numbers of a small tensor that belongs in the config."""
        tensor = self.tensor(name)
        if tensor.dtype != "F32" or len(tensor.shape) != 1 or tensor.shape[0] > _MOST_FACTORS:
            raise misshapen(name, tensor, "a short F32 vector")
        del self.tensors[name]
        return list(struct.unpack(f"<{tensor.shape[0]}f", self._files.read(tensor.file, tensor.offset, tensor.nbytes)))

    def refuse_unread_keys(self) -> None:
        if self._unread:
            keys = some_of([f"{self.architecture}.{key}" for key in sorted(self._unread)])
            message = (
                f"The GGUF file sets {keys}, which quantserve does not honour in this architecture, "
                f"and ignoring it could change the output. {USE_SAFETENSORS}"
            )
            raise CheckpointError.of("unsupported_architecture", message)

    def unsupported(self, key: str, why: str) -> CheckpointError:
        return CheckpointError.of("unsupported_architecture", f"{self._stated(key)}, but {why}. {USE_SAFETENSORS}")

    def invalid(self, key: str, what: str) -> CheckpointError:
        return CheckpointError.of("invalid_config", f"{self._stated(key)}, but it must be {what}. {CONVERT_AGAIN}")

    def _stated(self, key: str) -> str:
        value = f"{self._keys[key]!r:.80}" if self.has(key) else "missing"
        return f"The GGUF key {self.architecture}.{key} is {value}"

    def _get(self, key: str, default: Any, valid: Callable[[Any], bool], what: str) -> Any:
        self._unread.discard(key)
        value = self._keys.get(key, default)
        if not valid(value):
            raise self.invalid(key, what)
        return value


def misshapen(name: str, tensor: TensorInfo, expected: str) -> CheckpointError:
    message = f"{name} is {tensor}, but it must be {expected}. {CONVERT_AGAIN}"
    return CheckpointError.of("shape_mismatch", message)
