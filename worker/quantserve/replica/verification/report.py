"""What verification found."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass, replace
from typing import Any, Literal

from quantserve.errors import VerificationError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Finding:
    check: str
    outcome: Literal["passed", "failed", "warning", "skipped"]
    detail: str
    value: float | None = None
    private: bool = False  # the detail may quote a team's own check, or the answer to it

    def __str__(self) -> str:
        return f"{self.check}: {self.outcome}. {self.detail}"


@dataclass(frozen=True)
class Report:
    findings: list[Finding]

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.outcome == "failed"]

    def value(self, check: str) -> float | None:
        found = next((finding.value for finding in self.findings if finding.check == check), None)
        return found if found is not None and math.isfinite(found) else None

    def raise_failures(self) -> None:
        if self.failures:
            raise VerificationError(
                "Verification failed.\n"
                + "".join(f"- {finding.check}: {finding.detail}\n" for finding in self.failures)
                + "To serve it anyway, use --no-verify or --verify-warn-only (verification.mode in a QuantModel).",
                self.value("English text"),
            )

    def log(self) -> None:
        for finding in self.findings:
            level = logging.WARNING if finding.outcome in ("failed", "warning") else logging.INFO
            log.log(level, "Verification, %s", finding)

    def summary(self) -> dict[str, Any]:
        """For the operator, on a route that needs no key."""
        shown = [
            replace(finding, detail="The pod's log has the details.") if finding.private else finding
            for finding in self.failures or self.findings
        ]
        return {
            "passed": not self.failures,
            "bits_per_byte": self.value("English text"),
            "kl": self.value("reference"),
            "message": " ".join(map(str, shown)),
        }

    def __str__(self) -> str:
        width = max(len(finding.check) for finding in self.findings)
        return "\n".join(f"{each.outcome:8} {each.check:{width}}  {each.detail}" for each in self.findings)
