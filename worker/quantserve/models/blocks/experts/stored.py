"""Find a layer's experts in a checkpoint, whether they are stored stacked, fused or singly."""

from __future__ import annotations

from dataclasses import dataclass

from quantserve.errors import Problem
from quantserve.formats.fused import Arrangement, fused_tensors
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.tensors import Matrices, Matrix

_OTHER_NAMES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}

Expert = tuple[Matrix, ...]  # its gate if it has one, up and down


@dataclass(frozen=True, kw_only=True)
class Storage:
    """What a family's experts are like, and how it fuses them."""

    gated: bool = True
    alternating: bool = False  # fused, gate and up take turns row by row
    may_be_transposed: bool = False  # fused and not packed, inputs may come first
    bias: bool = False


@dataclass(frozen=True, kw_only=True)
class StoredExperts:
    inventory: Inventory
    module: str
    storage: Storage
    count: int
    width: int
    inputs: int

    def read(self) -> tuple[Matrices | None, Matrices, Matrices]:
        """The gates, the ups and the downs."""
        experts = self._stacked() or self._fused() or self._singly()
        *gates, ups, downs = map(Matrices.of, zip(*experts, strict=True))
        return gates[0] if gates else None, ups, downs

    def _stacked(self) -> list[Expert] | None:
        """As in GGUF, one matrix has the rows of every expert, so its format is described once for them all."""
        prefix = f"{self.module}.experts.stacked_"
        if not any(self.inventory.holds(prefix + name) for name in self._shapes()):
            return None
        if self.storage.gated and self.inventory.holds(f"{prefix}gate_up_proj"):
            both = self._unstack(f"{prefix}gate_up_proj", 2 * self.count, self.width, self.inputs)
            downs = self._unstack(f"{prefix}down_proj", self.count, self.inputs, self.width)
            return list(zip(both[::2], both[1::2], downs, strict=True))
        parts = [self._unstack(prefix + name, self.count, *shape) for name, shape in self._shapes().items()]
        return list(zip(*parts, strict=True))

    def _unstack(self, module: str, count: int, rows: int, columns: int) -> list[Matrix]:
        whole = self.inventory.plain_matrix(module, count * rows, columns, bias=self.storage.bias)
        return [whole.take(range(index * rows, (index + 1) * rows)) for index in range(count)]

    def _fused(self) -> list[Expert] | None:
        first = "experts.gate_up_proj" if self.storage.gated else "experts.up_proj"
        for names in ((first, "experts.down_proj"), ("input_linear", "output_linear")):
            up_name, down_name = (f"{self.module}.{name}" for name in names)
            if self.inventory.holds_fused(up_name) or self.inventory.holds_fused(down_name):
                transposed = self._is_transposed(up_name, down_name)
                downs = self._slices(down_name, self.inputs, self.width, Arrangement(transposed=transposed))
                return list(zip(*self._gates_and_ups(up_name, transposed), downs, strict=True))
        return None

    def _gates_and_ups(self, name: str, transposed: bool) -> list[list[Matrix]]:
        width, order = self.width, Arrangement(transposed=transposed)
        if not self.storage.gated:
            return [self._slices(name, width, self.inputs, order)]
        if self.storage.alternating:
            orders = [Arrangement(transposed=transposed, parity=parity) for parity in (0, 1)]
            return [self._slices(name, width, self.inputs, each) for each in orders]
        both = self._slices(name, 2 * width, self.inputs, order)
        return [[matrix.take(rows) for matrix in both] for rows in (range(width), range(width, 2 * width))]

    def _is_transposed(self, up_name: str, down_name: str) -> bool:
        """Both tensors are looked at, since one of them may be square."""
        checkpoint = self.inventory.checkpoint
        fits = []
        for name, shape in ((up_name, (self.inputs, 2 * self.width)), (down_name, (self.width, self.inputs))):
            if weight := fused_tensors(checkpoint, name).get("weight"):
                fits.append(checkpoint.tensors[weight].shape[1:] == shape)
        return self.storage.may_be_transposed and bool(fits) and all(fits)

    def _slices(self, name: str, rows: int, columns: int, order: Arrangement) -> list[Matrix]:
        return self.inventory.fused(name, self.count, rows, columns, order, bias=self.storage.bias)

    def _singly(self) -> list[Expert]:
        modules = [f"{self.module}.experts.{index}" for index in range(self.count)]
        missing = [index for index, module in enumerate(modules) if not self.inventory.holds(module)]
        stand_in = self._report(missing, modules[missing[0]]) if missing else ()
        return [self._expert(module) if self.inventory.holds(module) else stand_in for module in modules]

    def _expert(self, module: str) -> Expert:
        matrices = []
        for name, shape in self._shapes().items():
            held = self.inventory.first_held(f"{module}.{name}", f"{module}.{_OTHER_NAMES[name]}")
            matrices.append(self.inventory.plain_matrix(held, *shape, bias=self.storage.bias))
        return tuple(matrices)

    def _report(self, missing: list[int], module: str) -> Expert:
        """Gives a stand-in for the missing experts."""
        which = f"Expert {missing[0]} is"
        if len(missing) > 1:
            which = f"Expert {missing[0]} and {len(missing) - 1} more are"
        message = (
            f"{which} missing, of the {self.count} that config.json implies: no tensor is under {module}. "
            "Download or export the checkpoint again, or use the config that was saved with these weights."
        )
        problems = [Problem("missing_tensor", message)]
        return tuple(self.inventory.unreadable(module, *shape, problems) for shape in self._shapes().values())

    def _shapes(self) -> dict[str, tuple[int, int]]:
        shapes = {"up_proj": (self.width, self.inputs), "down_proj": (self.inputs, self.width)}
        return {"gate_proj": shapes["up_proj"], **shapes} if self.storage.gated else shapes
