"""What the head, the penalties and the draw read of each sampled row."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from quantserve.runner.rows import NOWHERE, Rows
from quantserve.runner.upload import Staged
from quantserve.sampling import Sampling
from quantserve_kernels.ops import Ops
from quantserve_kernels.penalties import PenalizedRows
from quantserve_kernels.sampling import NO_TOKEN, SamplingRows

_FLOATS = ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_INTEGERS = ("request_index", "adapter_slot", "top_k", "seed_low", "seed_high", "choice")


class RequestSettings:
    """A column of 32-bit words for each request index. The last is `nobody`'s, who is greedy and has no penalty."""

    def __init__(self, max_requests: int) -> None:
        self.nobody = max_requests
        self.words = np.zeros((len(_FLOATS) + len(_INTEGERS), max_requests + 1), np.int32)
        self.set(self.nobody, Sampling(max_tokens=1, temperature=0), adapter_slot=NOWHERE)

    def set(self, index: int, sampling: Sampling, *, adapter_slot: int) -> None:
        seed_high, seed_low = divmod(sampling.seed % 2**64, 2**32)
        integers = index, adapter_slot, max(sampling.top_k, 0), seed_low, seed_high, sampling.choice
        self.words[: len(_FLOATS)].view(np.float32)[:, index] = [getattr(sampling, name) for name in _FLOATS]
        self.words[len(_FLOATS) :, index] = np.array(integers, np.int64)  # which wraps around


class SamplingInputs:
    """For so many rows, in buffers that never move. Those that pad them are nobody's."""

    def __init__(self, count: int, settings: RequestSettings, device: torch.device) -> None:
        self._words = settings.words
        staged = self._staged = Staged(len(settings.words) + 4, count, device)
        self._own_words = staged.host[: len(settings.words)]
        paddings = zip(_FLOATS + _INTEGERS, settings.words[:, settings.nobody], strict=True)
        self._by_name = {name: staged.column(padding=padding).device for name, padding in paddings}
        self._by_name |= {name: self._by_name[name].view(torch.float32) for name in _FLOATS}
        self._places = staged.column(padding=0)
        self._noise_counters = staged.device[len(settings.words) - 3 :][:4]  # the seed, the choice and the place
        self._hidden_rows = staged.column(padding=0)
        self._logit_rows = staged.column(padding=np.arange(count))
        self._new_tokens = staged.column(padding=NO_TOKEN)
        staged.clear()

        self.hidden_rows = self._hidden_rows.device
        self.request_indexes = self._by_name["request_index"]
        self.adapter_slots = self._by_name["adapter_slot"]
        self.penalized = PenalizedRows(
            rows=self._logit_rows.device,
            request_indexes=self.request_indexes,
            new_tokens=self._new_tokens.device,
            repetition=self._by_name["repetition_penalty"],
            presence=self._by_name["presence_penalty"],
            frequency=self._by_name["frequency_penalty"],
        )

    def write_padding(self) -> None:
        self._staged.clear()
        self._staged.send()

    def write(self, rows: Rows, new_tokens: np.ndarray | None) -> None:
        """The sampled rows, with the tokens to count if any is penalized."""
        count = len(rows.sampled)
        if count < len(self._places.host):
            self._staged.clear()
        self._own_words[:, :count] = self._words.take(rows.of_sampled(rows.owners), axis=1)
        self._places.host[:count] = rows.of_sampled(rows.places)
        self._hidden_rows.host[:count] = rows.sampled
        if new_tokens is not None:
            self._new_tokens.host[:count] = new_tokens
        self._staged.send()

    def write_penalized(self, logit_rows: np.ndarray, request_indexes: np.ndarray, new_tokens: np.ndarray) -> None:
        """Only `penalized`, for some of a step's logits."""
        self._own_words[:] = self._words.take(request_indexes, axis=1)
        self._logit_rows.host[:] = logit_rows
        self._new_tokens.host[:] = new_tokens
        self._staged.send()

    def noise_keys(self, ops: Ops) -> Tensor:
        """A hash of the seed, the choice and the place: the same for draft and target, and on any replica."""
        return ops.noise_keys(self._noise_counters)

    def draws(self, keys: Tensor, *, truncates: bool) -> SamplingRows:
        return SamplingRows(
            temperature=self._by_name["temperature"],
            top_k=self._by_name["top_k"],
            top_p=self._by_name["top_p"],
            min_p=self._by_name["min_p"],
            keys=keys,
            truncates=truncates,
        )
