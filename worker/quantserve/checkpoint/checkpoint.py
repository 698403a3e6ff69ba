"""A model's config and tensor headers, and access to the bytes behind them."""

from __future__ import annotations

import hashlib
import json
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from quantserve.checkpoint.files import Files
from quantserve.checkpoint.tensors import TensorInfo, read_tensor
from quantserve.errors import Problem

if TYPE_CHECKING:
    from torch import Tensor

_SAMPLE_BYTES = 256


@dataclass(eq=False, repr=False)
class Checkpoint:
    """It holds no open file, and can be pickled."""

    name: str  # as the user typed it
    files: Files
    config: dict[str, Any]  # as transformers spells it
    quantization: dict[str, Any]  # see `read_quantization`
    tensors: dict[str, TensorInfo]
    revision: str | None = None  # the hub's branch, tag or commit, as the user typed it
    commit: str | None = None  # what the revision stood for, or a store's digest; None for a folder
    overrides: dict[str, Any] = field(default_factory=dict)  # which `config` has in it already
    problems: list[Problem] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)
    unreadable: frozenset[str] = frozenset()  # tensors of the index whose absence `problems` explains
    gguf_keys: Mapping[str, Any] | None = None  # of a GGUF's header, with its tokenizer and template
    is_adapter: bool = False  # then `config` is adapter_config.json

    def __getstate__(self) -> dict[str, Any]:
        """The fingerprint travels with it, since on another machine the same paths may hold other files.

        A GGUF's vocabulary stays behind: it takes megabytes, and no rank needs it.
        """
        state = vars(self) | {"fingerprint": self.fingerprint}
        if self.gguf_keys is not None:
            state["gguf_keys"] = {
                key: value for key, value in self.gguf_keys.items() if not key.startswith("tokenizer.")
            }
        return state

    def read(self, tensor: str | TensorInfo, rows: range | None = None, columns: range | None = None) -> Tensor:
        """A tensor in its stored type, or slices of its first two dimensions.

        A range that has a step, or reaches outside the tensor, raises IndexError.
        """
        info = self.tensors[tensor] if isinstance(tensor, str) else tensor
        return read_tensor(self.files, info, rows, columns)

    def read_bytes(self, name: str, limit: int) -> bytes:
        """The start of a tensor, without torch. At a remote source each call is a request."""
        info = self.tensors[name]
        return self.files.read(info.file, info.offset, min(limit, info.nbytes))

    def under(self, module: str, separator: str = ".") -> dict[str, TensorInfo]:
        """A module's tensors, by the rest of their names."""
        names = self._sorted_names
        found = names[bisect_left(names, module + separator) : bisect_left(names, module + chr(ord(separator) + 1))]
        return {name[len(module) + 1 :]: self.tensors[name] for name in found}

    @cached_property
    def fingerprint(self) -> str:
        """Equal for copies of one checkpoint. It covers the commit, or else a sample of every tensor."""
        digest = hashlib.sha256(json.dumps([self.config, self.quantization, self.commit], sort_keys=True).encode())
        for name in self._sorted_names:
            info = self.tensors[name]
            digest.update(f"{name} {info}".encode())
            if self.commit is None:
                length = min(_SAMPLE_BYTES, info.nbytes)
                digest.update(self.files.read(info.file, info.offset + (info.nbytes - length) // 2, length))
            elif self.gguf_keys is not None:  # one commit may hold several models of the same types and shapes
                digest.update(info.file.encode())
        return digest.hexdigest()[:32]

    @cached_property
    def _sorted_names(self) -> list[str]:
        return sorted(self.tensors)
