"""The adapters of a replica, as its callers see them."""

from __future__ import annotations

import hashlib
import logging
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from quantserve.errors import AdapterUnavailable
from quantserve.plan import Plan
from quantserve.plan.adapter_text import AdapterText
from quantserve.replica.verification.report import Finding, Report
from quantserve.text.template import ChatTemplate

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Variant:
    """The base, or the base under one version of an adapter."""

    adapter: str | None  # its key in the engine
    fingerprint: str  # replicas that agree on it may finish each other's answers
    vocabulary: str = ""  # those that agree on this may finish a canary's. Empty without a tokenizer
    template: ChatTemplate | None
    end_ids: frozenset[int] = frozenset()  # beside the base's


def digest_of(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


class Variants:
    """Any thread may use it, while another changes it."""

    def __init__(self, plan: Plan, base: Variant, texts: Mapping[str, AdapterText]) -> None:
        self._options = plan.options
        self._default = plan.default_adapter
        self._base = base
        self._lock = threading.RLock()
        self._adapters: dict[str, Variant | str] = {}  # by name. Of one that is withheld, the cause
        self._users: Counter[str | None] = Counter()  # requests, by key
        for name, adapter in plan.adapters.items():
            self.serve(name, key=name, version=adapter.checkpoint.fingerprint, text=texts[name])

    @property
    def served(self) -> dict[str, Variant]:
        """The adapters that are served beside MODEL, by name."""
        with self._lock:
            adapters = self._adapters.items()
            return {name: each for name, each in adapters if isinstance(each, Variant) and name != self._default}

    def __contains__(self, adapter: str) -> bool:
        return adapter in self._adapters and adapter != self._default

    def __getitem__(self, adapter: str | None) -> Variant:
        """None stands for MODEL, which may be an adapter itself."""
        name = adapter or self._default
        if name is None:
            return self._base
        found = self._adapters[name]
        if isinstance(found, str):
            raise AdapterUnavailable(name, found)
        return found

    @contextmanager
    def using(self, adapter: str | None) -> Iterator[Variant | None]:
        """Its present version, which the ranks keep until the block ends. None if there is no such adapter."""
        with self._lock:
            variant = self[adapter] if adapter is None or adapter in self else None
            key = variant.adapter if variant else None
            self._users[key] += 1
        try:
            yield variant
        finally:
            with self._lock:
                self._users[key] -= 1
                if not self._users[key]:
                    del self._users[key]

    def is_in_use(self, key: str) -> bool:
        return key in self._users

    def serve(self, name: str, *, key: str, version: str, text: AdapterText) -> None:
        base = self._base
        variant = Variant(
            adapter=key,
            fingerprint=digest_of(base.fingerprint + version),
            vocabulary=base.vocabulary and digest_of(base.vocabulary + version),
            template=text.template,
            end_ids=text.end_ids,
        )
        with self._lock:
            self._adapters[name] = variant

    def withhold(self, name: str, cause: str) -> None:
        with self._lock:
            self._adapters[name] = cause

    def remove(self, name: str) -> None:
        with self._lock:
            del self._adapters[name]

    def act_on(self, findings: Mapping[str, Finding]) -> None:
        """Those of the plan's adapters."""
        Report(list(findings.values())).log()
        if self._options.verify_warn_only:
            return
        if self._default:
            Report([findings[self._default]]).raise_failures()
        for name, finding in findings.items():
            if finding.outcome == "failed":
                log.error("The adapter %s is not served, since it failed verification.", name)
                self.withhold(name, f"It failed verification. {finding.detail}")
