"""Start a replica in the order that fails soonest: headers, text, ranks, weights, then its output."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Self

from quantserve.engine.control import EngineControl
from quantserve.engine.ranks import RankCalls
from quantserve.heap import trim_heap
from quantserve.options import EngineOptions, TextOptions
from quantserve.plan import Plan
from quantserve.plan.adapter_text import AdapterTexts
from quantserve.plan.fetch import fetch_weights
from quantserve.plan.verdict import TextFiles, judge
from quantserve.ranks.pods import Members
from quantserve.ranks.start import choose_device, start_ranks
from quantserve.replica.adapters.pool import AdapterPool
from quantserve.replica.assemble import assemble
from quantserve.replica.engine_process.client import EngineProcess
from quantserve.replica.pooling.prompts import PoolingPrompts
from quantserve.replica.variants import Variant, Variants, digest_of
from quantserve.replica.verification import Report, Verification
from quantserve.replica.verification.adapters import verify_adapters
from quantserve.replica.verification.pooling import PoolingVerification
from quantserve.text.generation import turn_end_ids
from quantserve.text.grammar_cache import GrammarCache

log = logging.getLogger(__name__)


def has_own_process(plan: Plan, has_server: bool) -> bool:
    """Whether the engine does. On a CPU, the server makes its text while the kernels hold no lock."""
    return has_server and plan.options.device == "cuda"


class Replica:
    def __init__(
        self,
        options: EngineOptions,
        text_options: TextOptions | None = None,
        *,
        wants_report: bool = False,
        members: Members | None = None,
        has_server: bool = False,
        on_verifying: Callable[[], None] = lambda: None,
    ) -> None:
        """`wants_report` verifies without acting on the result."""
        options = replace(options, device=choose_device(options))
        text_options = text_options or TextOptions()
        plan, text = judge(options, text_options)
        for warning in plan.warnings:
            log.warning("%s", warning.message)
        plan.raise_problems()  # from headers alone, before any weight is downloaded
        assert text is not None
        self.generation_source = text.generation_source
        self.tokenizer = text.tokenizer
        self.generation = text.generation

        # The leader's pod has the first ranks. Those in other pods fetch their own files.
        fetch_weights(plan, range(len(plan.ranks) // members.group.size) if members else None)
        self.plan = plan
        # Replicas that agree on this may finish each other's answers.
        identity = (
            plan.checkpoint.fingerprint,
            sorted(plan.formats.items()),
            options.tokenizer,
            options.tokenizer_revision,
        )
        vocabulary = ""
        if self.tokenizer and not plan.pooling:
            vocabulary = digest_of(repr(list(map(self.tokenizer.token_name, range(plan.vocab_size)))))
        base = Variant(
            adapter=None, fingerprint=digest_of(repr(identity)), vocabulary=vocabulary, template=text.template
        )
        self.variants = Variants(plan, base, text.adapters)
        self.adapter_texts = AdapterTexts(
            plan, text.tokenizer, text.template, keeps_template=bool(text_options.chat_template)
        )
        self.fingerprint = self.variants[None].fingerprint
        self.template = self.variants[None].template
        self.all_reduce_gbps: float | None = None
        self.report: Report | None = None

        self.grammars = GrammarCache(self.tokenizer, plan.vocab_size)

        ranks = EngineProcess(plan, members) if has_own_process(plan, has_server) else start_ranks(plan, members)
        self.close = ranks.close
        try:
            if len(plan.ranks) > 1:
                store = ranks.call(RankCalls.open_store)[0]
                assert store is not None
                self.all_reduce_gbps = min(ranks.call(RankCalls.join, store))
                log.info("%d ranks all-reduce at %.2f GB/s.", len(plan.ranks), self.all_reduce_gbps)
            verification: Verification | PoolingVerification | None = None
            adapter_findings = {}
            if (options.verify or wants_report) and plan.pooling and self.tokenizer:
                verification = PoolingVerification(plan, ranks, self.tokenizer)
            elif options.verify or wants_report:
                end_ids = self.generation.stop_token_ids | turn_end_ids(self.template, self.tokenizer)
                verification = Verification(plan, ranks, self.tokenizer, self.template, end_ids)
            self.engine: EngineControl
            if isinstance(ranks, EngineProcess):
                self.engine = ranks.assemble(self.tokenizer, self.grammars)
            else:
                self.engine = assemble(plan, ranks, self.grammars)
            self.close = self.engine.close
            self.adapter_pool = AdapterPool(plan, self.engine)
            self.pooling_prompts = self._make_pooling_prompts(text)
            if verification is not None:
                on_verifying()
                if isinstance(verification, PoolingVerification):
                    assert self.pooling_prompts is not None
                    self.report = verification.run(self.engine, self.pooling_prompts)
                else:
                    self.report = verification.run(self.engine)
                if not self.report.failures or options.verify_warn_only:
                    adapter_findings = verify_adapters(plan, self.adapter_pool, self.engine, self.tokenizer)
                self.engine.wait_until_idle()
                self.engine.restart_stats()
                trim_heap()
            ranks.call(RankCalls.count_experts)
            self.expert_counts = ranks.expert_counts
            if self.report is not None and options.verify:
                self.report.log()
                if not options.verify_warn_only:
                    self.report.raise_failures()
                self.variants.act_on(adapter_findings)
            elif self.report is not None:
                self.report = Report([*self.report.findings, *adapter_findings.values()])
        except BaseException:
            self.close()
            raise

    def _make_pooling_prompts(self, text: TextFiles) -> PoolingPrompts | None:
        if self.plan.pooling is None or text.tokenizer is None:
            return None
        positions = self.plan.model.learned_positions
        return PoolingPrompts(
            settings=self.plan.pooling,
            tokenizer=text.tokenizer,
            template=text.template,
            input_tokenizer=text.input_tokenizer,
            max_length=self.engine.max_model_len,
            vocab_size=self.plan.vocab_size,
            has_token_types=positions is not None and len(positions.token_types.rows) > 1,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
