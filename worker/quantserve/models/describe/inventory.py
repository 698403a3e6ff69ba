"""Match what an architecture needs against what a checkpoint stores, so that nothing is missed on either side."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Literal, NoReturn

from quantserve.checkpoint import Checkpoint
from quantserve.checkpoint.gguf.stored_model import CONVERT_AGAIN
from quantserve.checkpoint.tensors import FLOATS
from quantserve.errors import CheckpointError, Problem
from quantserve.formats import describe_weight, kv_scale_tensors
from quantserve.formats.dense import DenseWeight
from quantserve.formats.fused import PLAIN, Arrangement, describe_fused, fused_tensors
from quantserve.formats.stored import StoredWeight
from quantserve.models.describe.tensors import Matrix, Vector

_RECOMPUTED = ("rotary_emb.inv_freq", "rotary_pos_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")
_SAMPLE_BYTES = 4096

Head = Literal["language", "classifier", "none"]


@dataclass(frozen=True, kw_only=True)
class _Unreadable(StoredWeight):
    """Holds the place of a matrix that has a problem, so that the rest can still be checked."""

    def load(self, rows: range, columns: range) -> NoReturn:
        raise CheckpointError.of("missing_tensor", f"{self.module} cannot be read. Run quantserve inspect to see why.")


class Inventory:
    def __init__(
        self,
        checkpoint: Checkpoint,
        quantize: str | None,
        *,
        float_bits: int,
        vision: bool,
        mtp: bool,
        expert_parallel: bool | None = None,
        head: Head = "language",
    ) -> None:
        self.wanted_head = head
        self.checkpoint = checkpoint
        self.wants_vision = vision
        self.wants_mtp = mtp
        self.expert_parallel = expert_parallel
        self.problems: list[Problem] = []
        self.warnings: list[Problem] = []
        self.weights: dict[str, StoredWeight] = {}
        self._quantize = quantize
        self.float_bits = float_bits
        self._config_name = "the GGUF's header" if checkpoint.gguf_keys else "config.json"
        self._used: set[str] = set()
        self._lost = {
            name for tensor in checkpoint.unreadable for name in accumulate(tensor.split("."), "{}.{}".format)
        }

    def holds(self, module: str) -> bool:
        return bool(self.checkpoint.under(module)) or module in self._lost

    def holds_fused(self, name: str) -> bool:
        return bool(fused_tensors(self.checkpoint, name)) or name in self._lost

    def first_held(self, *modules: str) -> str:
        """Of the names that writers have given one module, the one used here; failing that, the first."""
        return next(filter(self.holds, modules), modules[0])

    def matrix(self, module: str, rows: int, columns: int, *, bias: bool = False, quantize: bool = True) -> Matrix:
        """`bias` demands one. In a quantized checkpoint any other counts too: quantizers add them, mostly of zeros."""
        stored = self._stored(module, (rows, columns), self._quantize if quantize else None)
        has_bias = bias or f"{module}.bias" in self.checkpoint.tensors
        if has_bias and not bias and not self.checkpoint.quantization:
            self._check_undeclared_bias(f"{module}.bias", rows)
        vector = self.vector(f"{module}.bias", rows) if has_bias else None
        return Matrix(stored=stored, rows=range(rows), columns=range(columns), bias=vector)

    def plain_matrix(
        self, module: str, rows: int, columns: int, *, bias: bool = False, quantize: bool = True
    ) -> Matrix:
        """One whose kernel takes it as it is, with no rotation of its input and no adaptor."""
        matrix = self.matrix(module, rows, columns, bias=bias, quantize=quantize)
        if matrix.stored.hadamard_size or matrix.stored.has_low_rank:
            message = f"{module} has a rotation or an adaptor, which it cannot have. Use another checkpoint."
            return self.unreadable(module, rows, columns, [Problem("unsupported_format", message)])
        return matrix

    def fused(
        self, name: str, count: int, rows: int, columns: int, order: Arrangement = PLAIN, *, bias: bool = False
    ) -> list[Matrix]:
        """Matrices that are stored as one tensor, [count, rows, columns] unless `order` says otherwise."""
        try:
            weights = describe_fused(self.checkpoint, name, count, (rows, columns), self._quantize, order)
        except CheckpointError as error:
            self._used.update(fused_tensors(self.checkpoint, name).values())
            return [self.unreadable(name, rows, columns, error.problems)] * count
        biases = self._fused_biases(f"{name}_bias", count, rows, order) if bias else [None] * count
        return [
            Matrix(stored=self._note(weight), rows=range(rows), columns=range(columns), bias=vector)
            for weight, vector in zip(weights, biases, strict=True)
        ]

    def unreadable(self, module: str, rows: int, columns: int, problems: Sequence[Problem]) -> Matrix:
        """Report what is wrong with a module, and give a stand-in for it."""
        if not self._is_lost(module):
            self.problems += problems
        self.skip(module)
        stored = _Unreadable(
            module=module, shape=(rows, columns), format="", tensors=frozenset(), bits_per_weight=0, resident_bits=0
        )
        return Matrix(stored=stored, rows=range(rows), columns=range(columns))

    def table(self, module: str, rows: int, columns: int) -> Matrix:
        """An embedding. It has no bias, and `--quantization` leaves it alone."""
        return Matrix(stored=self._stored(module, (rows, columns), None), rows=range(rows), columns=range(columns))

    def vector(self, name: str, *shape: int) -> Vector:
        self._used.add(name)
        found = self.checkpoint.tensors.get(name)
        if found is None:
            if not self._is_lost(name):
                self._report(
                    "missing_tensor", f"The tensor {name} is missing. Download or export the checkpoint again."
                )
        elif tuple(found.shape) != shape:
            self._report(
                "shape_mismatch",
                f"{name} has shape {list(found.shape)}, but {self._config_name} implies {list(shape)}. "
                + self._remedy("Use the config that was saved with these weights."),
            )
        elif found.dtype not in FLOATS:
            self._report("shape_mismatch", f"{name} is stored as {found.dtype}. Export the model with it unquantized.")
        return Vector(name=name, shape=shape, rows=range(shape[0]))

    def scalar(self, name: str) -> Vector:
        """A tensor of no dimensions, as a vector of one."""
        found = self.checkpoint.tensors.get(name)
        if found is None or found.shape or found.dtype not in FLOATS:
            return self.vector(name, 1)  # which takes one number, and reports all else
        self._used.add(name)
        return Vector(name=name, shape=(1,), rows=range(1), part=found.view(1))

    def use_kv_scales(self, attention: str) -> None:
        self._used.update(kv_scale_tensors(self.checkpoint, attention))

    def skip(self, module: str) -> None:
        self._used.update(f"{module}.{suffix}" for suffix in self.checkpoint.under(module))

    def skip_tensor(self, name: str) -> None:
        self._used.add(name)

    def skip_copied_scales(self, head: str, embedding: str) -> bool:
        """Whether a tied head holds only a copy of its embedding's scales: transformers ties the codes alone."""
        copy, original = f"{head}.weight_scale", f"{embedding}.weight_scale"
        if self.checkpoint.under(head).keys() != {"weight_scale"} or original not in self.checkpoint.tensors:
            return False
        if self.checkpoint.read_bytes(copy, _SAMPLE_BYTES) != self.checkpoint.read_bytes(original, _SAMPLE_BYTES):
            return False
        self.skip(head)
        return True

    def report_unused(self) -> None:
        for name in self.checkpoint.tensors:
            if name not in self._used and not name.endswith(_RECOMPUTED):
                self._report(
                    "unexpected_tensor",
                    f"The model that {self._config_name} describes has no place for the tensor {name}, and ignoring "
                    "it could change the output. "
                    + self._remedy("Use the config that was saved with these weights, or remove the tensor."),
                )

    def _fused_biases(self, name: str, count: int, rows: int, order: Arrangement) -> Sequence[Vector | None]:
        whole = self.vector(name, count, rows if order.parity is None else 2 * rows)
        found = self.checkpoint.tensors.get(name)
        if found is None or tuple(found.shape) != whole.shape:  # which is reported
            return [None] * count
        parts = (order.view(found.entry(index), rows) for index in range(count))
        return [Vector(name=name, shape=(rows,), rows=range(rows), part=part) for part in parts]

    def _stored(self, module: str, shape: tuple[int, int], quantize: str | None) -> StoredWeight:
        try:
            stored = describe_weight(self.checkpoint, module, shape, quantize)
        except CheckpointError as error:
            return self.unreadable(module, *shape, error.problems).stored
        return self._note(stored)

    def _note(self, stored: StoredWeight) -> StoredWeight:
        if isinstance(stored, DenseWeight):
            stored = replace(stored, resident_bits=self.float_bits)
        self.weights[stored.module] = stored
        self._used |= stored.tensors
        return stored

    def _check_undeclared_bias(self, name: str, rows: int) -> None:
        """transformers drops it, so unless it is all zeros, either the config or the tensor is wrong."""
        itemsize = self.checkpoint.tensors[name].itemsize
        values = bytearray(self.checkpoint.read_bytes(name, rows * itemsize))
        last_bytes = slice(itemsize - 1, None, itemsize)
        values[last_bytes] = bytes(byte & 0x7F for byte in values[last_bytes])  # the sign bit: -0.0 is zero too
        if any(values):
            self._report(
                "unexpected_tensor",
                f"{name} is not zero, but the model that {self._config_name} describes has no such bias. "
                + self._remedy("Correct attention_bias, mlp_bias or model_type there, or remove the tensor."),
            )

    def _is_lost(self, name: str) -> bool:
        """Whether a tensor, or one of a module's, went missing with a file that has been reported already."""
        checkpoint = self.checkpoint
        if not checkpoint.unreadable:  # without an index, nothing says what a bad file held
            return bool(checkpoint.problems)
        return name in self._lost

    def _remedy(self, beside_a_config: str) -> str:
        return CONVERT_AGAIN if self.checkpoint.gguf_keys else beside_a_config

    def _report(self, code: str, message: str) -> None:
        self.problems.append(Problem(code, message))
