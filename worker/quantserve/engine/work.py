"""An estimate of what a chunk adds to its step, in multiply-adds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from quantserve.models.describe.model import ModelSpec
from quantserve.models.describe.tensors import matrices_of

# Work that is no matmul, as the multiply-adds that take a CPU as long.
_READING_A_CACHED_VALUE = 16
_DRAWING_A_LOGIT = 100
_REPORTING_A_LOGIT = 250


@dataclass(frozen=True, kw_only=True)
class Work:
    row: int  # in the layers' matmuls
    sample: int  # the logits of a row, and its token or its score
    report: int  # their log-probabilities
    # For a token of context, by how far back the layers see.
    attending: Mapping[int, int]  # for each row
    reading: Mapping[int, int]  # once for a chunk

    @classmethod
    def of(cls, model: ModelSpec, max_model_len: int) -> Work:
        blocks = [block for layer in model.layers for block in layer.blocks]
        weights = sum(len(matrix.rows) * len(matrix.columns) for matrix in matrices_of(model.layers))
        attending: Counter[int] = Counter()
        reading: Counter[int] = Counter()
        for block in blocks:
            if block.cache_kind is not None and not block.cache_kind.recurrent:
                reach = block.cache_kind.window or max_model_len
                attending[reach] += 2 * model.hidden_size  # about what all heads' keys and values add up to
                reading[reach] += block.cache_elements * _READING_A_CACHED_VALUE
        return cls(
            row=weights - sum(block.idle_parameters for block in blocks),
            sample=model.vocab_size * (model.hidden_size + _DRAWING_A_LOGIT),
            report=model.vocab_size * _REPORTING_A_LOGIT,
            attending=attending,
            reading=reading,
        )

    def of_row(self, context: int) -> int:
        return self.row + _over_context(self.attending, context)

    def of_chunk(self, context: int) -> int:
        """Beside its rows."""
        return _over_context(self.reading, context)


def _over_context(per_token: Mapping[int, int], context: int) -> int:
    return sum(work * min(context, reach) for reach, work in per_token.items())
