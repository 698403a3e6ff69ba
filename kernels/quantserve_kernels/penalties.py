"""Repetition, presence and frequency penalties, from token counts that stay on the device."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

# A token's count is IN_PROMPT if the prompt has it, plus IN_ANSWER for each time that the answer does.
IN_PROMPT = 1
IN_ANSWER = 2


@dataclass(frozen=True, kw_only=True)
class PenalizedRows:
    rows: Tensor  # int32 [P], distinct rows of the logits; -1 pads a step that Triton's kernel captures
    request_indexes: Tensor  # int32 [P], their distinct rows of the counts
    new_tokens: Tensor  # int32 [P], each counted into its answer first; negative for none
    repetition: Tensor  # float32 [P]; 1 changes nothing
    presence: Tensor  # float32 [P]
    frequency: Tensor  # float32 [P]


def penalize(logits: Tensor, counts: Tensor, penalized: PenalizedRows) -> None:
    """Change float32 `logits` and int32 `counts` [requests, vocabulary] in place. A NaN stays one."""
    cells = penalized.request_indexes.long() * counts.shape[1] + penalized.new_tokens.clamp(min=0)
    counts.view(-1).index_add_(0, cells, torch.where(penalized.new_tokens >= 0, IN_ANSWER, 0).int())
    rows = penalized.rows.long()
    counts = counts.index_select(0, penalized.request_indexes)
    values = logits.index_select(0, rows)
    repetition = penalized.repetition[:, None]
    lowered = torch.where(values > 0, values / repetition, values * repetition)
    values = torch.where(counts > 0, lowered, values)
    answered = counts // IN_ANSWER
    costs = penalized.presence[:, None] + penalized.frequency[:, None] * answered
    logits.index_copy_(0, rows, torch.where(answered > 0, values - costs, values))
