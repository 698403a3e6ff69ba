"""Errors that reach users. Each message names the cause and the remedy."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

_REPORTED_CHARACTERS = 1500  # Kubernetes keeps 4096 bytes of a termination message
PROBLEM_REASONS = {
    "model_not_found": "ModelNotFound",
    "revision_not_found": "RevisionNotFound",
    "hub_token_missing": "HubTokenMissing",
    "hub_licence_not_accepted": "HubLicenceNotAccepted",
    "hub_access_denied": "HubAccessDenied",
    "hub_unreachable": "HubUnreachable",
    "store_credentials_missing": "StoreCredentialsMissing",
    "store_access_denied": "StoreAccessDenied",
    "store_misconfigured": "StoreMisconfigured",
    "store_unreachable": "StoreUnreachable",
    "store_changed": "StoreChanged",
    "disk_full": "DiskFull",
    "does_not_fit": "DoesNotFit",
}


class QuantServeError(Exception):
    """The base of every error that quantserve raises on purpose."""

    reason = "Failed"  # as it appears in a QuantModel's conditions

    def report(self) -> dict[str, Any]:
        """What the operator is told when a pod ends with this error."""
        return {"reason": self.reason, "message": str(self)[:_REPORTED_CHARACTERS]}

    def __reduce__(self) -> tuple[Any, ...]:
        """Errors pass between processes. By default, pickle would call `__init__` again with only the message."""
        return _rebuild, (type(self), self.args), vars(self)


def _rebuild(kind: type[QuantServeError], args: tuple[Any, ...]) -> QuantServeError:
    return kind.__new__(kind, *args)


class OptionError(QuantServeError):
    reason = "InvalidOptions"


@dataclass(frozen=True)
class Problem:
    code: str  # snake_case and stable
    message: str


class CheckpointError(QuantServeError):
    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = list(problems)
        known = (PROBLEM_REASONS[problem.code] for problem in self.problems if problem.code in PROBLEM_REASONS)
        self.reason = next(known, "InvalidCheckpoint")
        super().__init__("\n".join(problem.message for problem in self.problems))

    @classmethod
    def of(cls, code: str, message: str) -> CheckpointError:
        return cls([Problem(code, message)])


class OutOfMemory(QuantServeError):
    reason = "OutOfMemory"


class VerificationError(QuantServeError):
    reason = "VerificationFailed"

    def __init__(self, message: str, bits_per_byte: float | None = None) -> None:
        super().__init__(message)
        self.bits_per_byte = bits_per_byte

    def report(self) -> dict[str, Any]:
        return super().report() | {"bits_per_byte": self.bits_per_byte}


class RankFailure(QuantServeError):
    """The replica cannot go on. Another replica may finish its requests."""

    reason = "RankFailed"


class InvalidRequest(QuantServeError):
    """The request is at fault, and would fail anywhere."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class AdapterUnavailable(InvalidRequest):
    def __init__(self, name: str, cause: str) -> None:
        super().__init__(f"The adapter {name} is not served. {cause}", "model", "adapter_unavailable")
        self.cause = cause


class GenerationError(QuantServeError):
    """One request failed; the engine goes on."""


class NonFiniteLogits(GenerationError):
    def __init__(self) -> None:
        super().__init__(
            "The model's logits were not finite, so nothing was sampled. If float16 overflowed, use "
            "--dtype bfloat16; otherwise check the checkpoint with `quantserve verify`."
        )
