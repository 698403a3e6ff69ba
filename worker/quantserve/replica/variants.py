"""The adapters of a replica, as its callers see them."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass

from quantserve.errors import AdapterUnavailable
from quantserve.plan import Plan
from quantserve.plan.adapter_text import AdapterText
from quantserve.replica.verification.report import Finding, Report
from quantserve.text.template import ChatTemplate

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Variant:
    """The base, or the base under one adapter."""

    adapter: str | None
    fingerprint: str  # replicas that agree on it may finish each other's answers
    template: ChatTemplate | None
    end_ids: frozenset[int] = frozenset()  # beside the base's


class Variants:
    def __init__(self, plan: Plan, base: Variant, texts: Mapping[str, AdapterText]) -> None:
        self._options = plan.options
        self._default = plan.default_adapter
        self._withheld: dict[str, str] = {}  # with the cause
        self._variants: dict[str | None, Variant] = {None: base}
        for name, adapter in plan.adapters.items():
            both = base.fingerprint + adapter.checkpoint.fingerprint
            fingerprint = hashlib.sha256(both.encode()).hexdigest()[:32]
            text = texts[name]
            self._variants[name] = Variant(
                adapter=name, fingerprint=fingerprint, template=text.template, end_ids=text.end_ids
            )

    @property
    def names(self) -> list[str]:
        """Of the adapters that are served beside MODEL."""
        return [name for name in self._variants if name and name != self._default and name not in self._withheld]

    def __contains__(self, adapter: str) -> bool:
        return adapter in self._variants and adapter != self._default

    def __getitem__(self, adapter: str | None) -> Variant:
        """None stands for MODEL, which may be an adapter itself."""
        if adapter in self._withheld:
            raise AdapterUnavailable(adapter, self._withheld[adapter])
        return self._variants[adapter or self._default]

    def act_on(self, findings: Mapping[str, Finding]) -> None:
        Report(list(findings.values())).log()
        if self._options.verify_warn_only:
            return
        if self._default:
            Report([findings[self._default]]).raise_failures()
        for name, finding in findings.items():
            if finding.outcome == "failed":
                log.error("The adapter %s is not served, since it failed verification.", name)
                self._withheld[name] = f"It failed verification. {finding.detail}"
