"""Record a step's kernel calls, to run them again as one program: the CPU's counterpart of a CUDA graph."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from quantserve_kernels.cpu.processor import Call, Processor
from quantserve_kernels.host_memory import CACHE_LINE, as_tensor, huge_pages, round_up


@dataclass(frozen=True)
class Replay:
    processor: Processor
    program: bytes
    result: Tensor
    operands: list[torch.UntypedStorage]  # the program holds only their addresses

    def __call__(self) -> Tensor:
        self.processor.run(self.program)
        return self.result


class Arena:
    """The memory that all recordings keep their intermediates in."""

    def __init__(self) -> None:
        self._memory = torch.empty(0, dtype=torch.uint8)

    def at_least(self, size: int) -> Tensor:
        """Earlier recordings keep the memory they had. It at least doubles, so those add up to less than this."""
        if size > len(self._memory):
            self._memory = as_tensor(huge_pages(2 * size))
        return self._memory


class OnlyViews(TorchDispatchMode):
    """Refuses torch's own computing inside a recorded step, since a replay repeats only the native calls."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler at the first op, which takes seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.empty.memory_format:
            return op(*args, **kwargs or {})
        if op.is_view:
            result = op(*args, **kwargs or {})
            # Some, such as reshape and contiguous, copy when no view will do.
            if not isinstance(result, Tensor) or _home(result) == _home(args[0]) or not result.numel():
                return result
        raise RuntimeError(f"A recorded step calls {op}, which a replay would skip. Use only Ops and views in it.")


class Recording:
    """Nothing runs while a step is recorded, and the tensors that it allocates only stand for their places."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self._intermediates: dict[int, Tensor] = {}  # by the address of their storage

    def empty(self, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        with no_dispatch():  # most of a step's torch calls are this one, and `OnlyViews` would slow it down
            placeholder = torch.empty(rows, columns, dtype=dtype)
        self._intermediates[placeholder.data_ptr()] = placeholder
        return placeholder

    def finish(self, result: Tensor, processor: Processor, arena: Arena) -> Replay:
        operands = [call.tensors() for call in self.calls] + [[result]]
        offsets, size = self._place([{_home(tensor) for tensor in tensors} for tensors in operands])
        memory = arena.at_least(size)
        moves = {home: memory.data_ptr() + offset - home for home, offset in offsets.items()}

        def address(tensor: Tensor) -> int:
            return tensor.data_ptr() + moves.get(_home(tensor), 0)

        if _home(result) in moves:
            place = memory[offsets[_home(result)] :][: result.untyped_storage().nbytes()].view(result.dtype)
            result = place[result.storage_offset() :].as_strided(result.shape, result.stride())
        kept = {_home(t): t.untyped_storage() for tensors in operands for t in tensors if _home(t) not in moves}
        program = b"".join(call.encode(address) for call in self.calls)
        return Replay(processor, program, result, [memory.untyped_storage(), *kept.values()])

    def _place(self, uses: list[set[int]]) -> tuple[dict[int, int], int]:
        """Give each intermediate the lowest offset that is free from its first use to its last."""
        last_use = {home: index for index, homes in enumerate(uses) for home in homes}
        offsets: dict[int, int] = {}
        live: list[tuple[int, int, int]] = []  # start, end and last use, by start
        total = 0
        for index, homes in enumerate(uses):
            live = [span for span in live if span[2] >= index]
            for home in homes:
                if home in offsets or home not in self._intermediates:
                    continue
                start, size = 0, round_up(self._intermediates[home].nbytes, CACHE_LINE)
                for taken_start, taken_end, _ in live:
                    if start + size <= taken_start:
                        break
                    start = taken_end
                offsets[home], total = start, max(total, start + size)
                live = sorted([*live, (start, start + size, last_use[home])])
        return offsets, total


def _home(tensor: Tensor) -> int:
    """Where a tensor's storage begins, which all its views share."""
    return tensor.data_ptr() - int(tensor.storage_offset()) * tensor.element_size()
