"""GPTQ's tensors have two versions, and several writers, each with its own way to say which it wrote."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from quantserve.errors import CheckpointError


@dataclass(frozen=True, kw_only=True)
class Dialect:
    name: str  # in `inspect`
    widths: tuple[int, ...]  # of the codes, in bits
    label_key: str
    label_files: str
    read_label: Callable[[dict[str, Any]], str]  # from the settings, where it may have other spellings
    version_1: str  # the label of zero points that are stored less one
    version_2: str  # the label of those stored as they are

    def check_label(self, module: str, zero: int, bits: int, minus_one: bool) -> None:
        """A symmetric zero point is the middle code. Read as the wrong version, it comes out one step off."""
        middle = 2 ** (bits - 1)
        if minus_one and zero == middle + 1:
            raise self._mislabelled(module, label=self.version_1, truth=self.version_2)
        if not minus_one and zero == middle - 1:
            raise self._mislabelled(module, label=self.version_2, truth=self.version_1)

    def _mislabelled(self, module: str, *, label: str, truth: str) -> CheckpointError:
        return CheckpointError.of(
            "mislabelled_zero_points",
            f"{module}.qzeros holds the zero points of {self.label_key} {truth}, but the checkpoint is labelled "
            f'{label}: every weight would be off by one step. Set "{self.label_key}": "{truth}" in its '
            f"quantization settings ({self.label_files}).",
        )
