"""All the checks, in order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from quantserve.engine.control import EngineControl
from quantserve.engine.ranks import RankControl
from quantserve.errors import GenerationError, InvalidRequest
from quantserve.plan import Plan
from quantserve.replica.verification import texts
from quantserve.replica.verification.kept import cache_folder
from quantserve.replica.verification.language import Language
from quantserve.replica.verification.numerics import Numerics
from quantserve.replica.verification.report import Finding, Report
from quantserve.text.template import ChatTemplate
from quantserve.text.tokenizer import Tokenizer


class Verification:
    """Made before the weights load, since that is when the reference has the device to itself."""

    def __init__(
        self,
        plan: Plan,
        ranks: RankControl,
        tokenizer: Tokenizer | None,
        template: ChatTemplate | None,
        stop_token_ids: frozenset[int],
    ) -> None:
        self._options = plan.options
        self._adapter = plan.default_adapter
        self._tokenizer, self._template, self._stop_token_ids = tokenizer, template, stop_token_ids
        cache = cache_folder() if plan.options.verify else None  # `quantserve verify` always computes the reference
        self._numerics = Numerics(plan, ranks, tokenizer.encode(texts.ENGLISH) if tokenizer else (), cache)

    def run(self, engine: EngineControl) -> Report:
        findings = self._numerics.run(engine)
        finite = findings[0].outcome == "passed"
        checks: dict[str, Callable[..., Finding]] = {
            "English text": partial(Language.english, limit=self._options.max_bits_per_byte),
            "copying": Language.copying,
            "chat turn": Language.chat_ends,
        }
        own_checks = {
            f"your check {number}": partial(Language.own_check, check=own)
            for number, own in enumerate(self._options.verify_checks, 1)
        }
        for name, check in (checks | own_checks).items():
            if self._tokenizer is None:
                findings.append(Finding(name, "skipped", "There is no tokenizer."))
            elif not finite:
                findings.append(Finding(name, "skipped", "The logits are not finite."))
            else:
                language = Language(engine, self._tokenizer, self._template, self._stop_token_ids, self._adapter)
                try:
                    findings.append(check(language, name))
                except (InvalidRequest, GenerationError) as error:
                    findings.append(Finding(name, "failed", f"It could not run. {error}"))
        return Report([replace(finding, private=finding.check in own_checks) for finding in findings])
