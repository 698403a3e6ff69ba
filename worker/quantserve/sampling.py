"""Sampling parameters, each declared once with its range and default.

HTTP's schema, gRPC's checks, generation_config.json's reader, the resume state and `Engine` all read this. A new
parameter is one field of `Sampling`, a field of the same name in inference.proto, and the kernel that applies it.
"""

from __future__ import annotations

import math
import secrets
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any

from quantserve.errors import InvalidRequest

ANY_SEED = -1  # how vLLM's and llama.cpp's clients ask for a random one
LARGEST_COUNT = 2**31 - 1
_GREEDY_BELOW = 1e-5  # a smaller temperature or top_p leaves one token, and would underflow


@dataclass(frozen=True, kw_only=True)
class Parameter:
    """The values that a numeric setting may have."""

    kind: type[int] | type[float]
    least: float
    most: float
    api_most: float | None = None  # OpenAI's API stops here, though a model's default or `Engine` may go further
    off: float | None = None  # another way to write 0
    in_generation_config: bool = False  # a model may give its own default, under the same name
    saturates: bool = False  # more than `most` means `most`: in that file, and in `Engine` if it is a count

    def checked(self, name: str, value: Any) -> Any:
        """`value` as a plain number, or InvalidRequest."""
        if self.kind is int and not _is_whole(value):
            rule = "a whole number"
        elif not _is_number(value):
            rule = "a number"
        elif value < self.least:
            rule = f"at least {self.least}"
        elif value <= self.most:
            return self.canonical(self.kind(value))
        elif self.saturates and self.kind is int:
            return self.most
        else:
            rule = f"at most {self.most}"
        raise InvalidRequest(f"{name} must be {rule}, not {value!r:.200}.", name)

    def check_for_api(self, name: str, value: float) -> None:
        most = self.most if self.api_most is None else self.api_most
        if not self.least <= value <= most:
            raise InvalidRequest(f"{name} must be from {self.least} to {most}.", name)

    def canonical(self, value: float) -> float:
        return 0 if value == self.off else value


def _is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _is_number(value: Any) -> bool:
    if isinstance(value, Integral):
        return _is_whole(value)
    return isinstance(value, Real) and not math.isnan(value)


def _parameter(default: float, **rules: Any) -> Any:
    return field(default=default, metadata={"parameter": Parameter(kind=type(default), **rules)})


@dataclass(frozen=True)
class Sampling:
    max_tokens: int  # resumed tokens count; 0 only scores the prompt
    _: KW_ONLY
    seed: int = 0
    choice: int = 0  # which of a completion's n choices this is
    temperature: float = _parameter(1.0, least=0, most=10**9, api_most=2, in_generation_config=True)
    top_k: int = _parameter(0, least=-1, most=LARGEST_COUNT, off=-1, in_generation_config=True, saturates=True)
    top_p: float = _parameter(1.0, least=0, most=1, in_generation_config=True, saturates=True)
    min_p: float = _parameter(0.0, least=0, most=1, in_generation_config=True)
    presence_penalty: float = _parameter(0.0, least=-2, most=2)
    frequency_penalty: float = _parameter(0.0, least=-2, most=2)
    repetition_penalty: float = _parameter(1.0, least=0.01, most=100, in_generation_config=True)
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop_token_ids: frozenset[int] = frozenset()  # the model's own end tokens belong here too
    logprobs: int | None = None  # how many alternatives to report; None reports nothing
    prompt_logprobs: int | None = None

    def for_kernels(self, vocab_size: int) -> Sampling:
        """The same meaning, without the extreme values that a kernel would get wrong."""
        changes: dict[str, Any] = {"seed": self.seed % 2**63}
        if min(self.temperature, self.top_p) < _GREEDY_BELOW:
            changes["temperature"] = 0.0
            changes["top_p"] = 1.0
        if self.top_k >= vocab_size:
            changes["top_k"] = 0
        if self.logprobs is not None:
            changes["logprobs"] = min(self.logprobs, vocab_size)
        if self.prompt_logprobs is not None:
            changes["prompt_logprobs"] = min(self.prompt_logprobs, vocab_size)
        return replace(self, **changes)


# These pass by name from a request to the kernels.
PARAMETERS: dict[str, Parameter] = {each.name: each.metadata["parameter"] for each in fields(Sampling) if each.metadata}
DEFAULTS: dict[str, Any] = {each.name: each.default for each in fields(Sampling) if each.name in PARAMETERS}

# These are spelt differently from route to route, or have no fixed default.
MAX_TOKENS = Parameter(kind=int, least=1, most=LARGEST_COUNT, saturates=True)
CHOICES = Parameter(kind=int, least=1, most=LARGEST_COUNT)
SEED = Parameter(kind=int, least=-(2**63), most=2**63 - 1)
LOGPROBS = Parameter(kind=int, least=0, most=20)
LOGIT_BIAS = Parameter(kind=float, least=-100, most=100)
PRIORITY = Parameter(kind=int, least=-(2**63), most=2**63 - 1)


def random_seed() -> int:
    return secrets.randbits(63)
