"""The regression gate: a new revision gets traffic only if it predicts the texts about as well as the serving one.

The operator has a replica of each score the texts. A figure is kept with the texts' digest, and two are compared only
if both have the digest of the texts as they are now.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import timedelta

from quantserve_operator.builders.support import api_key
from quantserve_operator.decision import pod_state, revisions
from quantserve_operator.decision.actions import ScoreTexts
from quantserve_operator.decision.conditions import SCORING, Finding
from quantserve_operator.decision.groups import Group, Phase
from quantserve_operator.decision.observed import Observed
from quantserve_operator.status import Cause, Comparison, Revision, Score, Status
from quantserve_operator.texts import Texts

REGRESSED = "Regressed"
SCORING_FAILED = "ScoringFailed"

_PATIENCE = timedelta(minutes=1)  # a network policy or a mesh may admit the operator to a new pod late
_WAY_OUT = "To go on without the gate, remove verification.maxRegression."


@dataclass(frozen=True, kw_only=True)
class Gate:
    finding: Finding | None = None  # None if no gate is set
    is_open: bool = True  # for the revision on trial
    needs_baseline: bool = False  # a replica of the serving revision must run, even if the model sleeps
    scorings: list[ScoreTexts] = field(default_factory=list)


def advance(observed: Observed, status: Status, groups: list[Group]) -> Gate:
    for revision in status.revisions:
        revision.awaits_baseline = None
    limit, texts = observed.model.spec.verification.max_regression, observed.texts
    if limit is None:
        _reopen(status.current, REGRESSED, SCORING_FAILED)
        if observed.model.spec.verification.texts_from:  # CEL cannot see a Decimal, so the CRD cannot refuse this
            return Gate(finding=Finding("Unknown", "NoLimit", "The gate is off: textsFrom needs maxRegression."))
        return Gate()

    assert texts is not None
    if isinstance(texts, Cause):
        _hold(status, groups)
        return Gate(finding=Finding.against(texts), is_open=False)
    for revision in status.revisions:
        if isinstance(score := observed.scores.get(revision.name), Score) and score.texts == texts.digest:
            revision.score = score
    return _Judgement(observed, status, groups, texts, float(limit)).gate()


@dataclass(frozen=True)
class _Judgement:
    observed: Observed
    status: Status
    groups: list[Group]
    texts: Texts
    limit: float

    def gate(self) -> Gate:
        serving, current = self.status.last_good, self.status.current
        if serving is None:
            return Gate(
                finding=Finding("Unknown", "NoBaseline", "No revision serves yet, so the first is not compared.")
            )

        comparison = self._compare(current, serving) if current and current.state != "Good" else None
        if comparison is None or self._is_within_limit(comparison):
            _reopen(current, REGRESSED)
        candidate = self.status.on_trial
        if current and comparison and (candidate or _stopped_for(current, REGRESSED)):
            return self._verdict(current, comparison)

        if self._figure(serving) is None:
            _hold(self.status, self.groups)
            return self._await_score(serving, needs_baseline=candidate is not None)
        if candidate:
            self._give_up_if_in_the_way(candidate)
        if cause := _stopped_for(current, SCORING_FAILED):
            return Gate(finding=Finding.against(cause), is_open=False)
        if candidate:
            return self._await_score(candidate, needs_baseline=False)
        if serving.comparison:
            return Gate(finding=Finding("True", "WithinLimit", _figures(serving, serving.comparison)))
        message = (
            f"Revision {serving.name} costs {self._figure(serving)} bits per byte on {self.texts.name}. "
            "It was not compared with another; the next revision will be compared with it."
        )
        return Gate(finding=Finding("True", "Baseline", message))

    def _verdict(self, revision: Revision, comparison: Comparison) -> Gate:
        revision.comparison = comparison
        figures = _figures(revision, comparison)
        if self._is_within_limit(comparison):
            return Gate(finding=Finding("True", "WithinLimit", figures))
        remedy = f"verification.maxRegression allows {self.limit:+.2%}; raise it to let the revision through."
        cause = Cause(reason=REGRESSED, message=f"{figures} {remedy}")
        if revision.state == "Failed" and revision.last_failure:
            revision.last_failure.message = cause.message
        else:
            revisions.give_up(revision, cause, self.observed.now)
        return Gate(finding=Finding.against(cause), is_open=False)

    def _give_up_if_in_the_way(self, candidate: Revision) -> None:
        """A revision that cannot score gets no traffic, so it must not keep out a replica that would."""
        group, failure, now = self._scorer(candidate), self.observed.scores.get(candidate.name), self.observed.now
        if group is None or not isinstance(failure, Cause) or not revisions.is_crowded_out(self.status, self.groups):
            return
        if now - pod_state.ready_changed_at(group.pods[0]) > _PATIENCE:
            why = f"Revision {candidate.name} cannot score {self.texts.name}, and the serving revision needs its room."
            cause = Cause(reason=SCORING_FAILED, message=f"{why} {failure.message} {_WAY_OUT}")
            revisions.give_up(candidate, cause, now)

    def _scorer(self, revision: Revision) -> Group | None:
        ready = (group for group in self.groups if group.ready and group.revision == revision.name)
        return next((group for group in ready if not group.has_old_key), None)

    def _await_score(self, revision: Revision, *, needs_baseline: bool) -> Gate:
        model, settings = self.observed.model, self.observed.settings
        group = self._scorer(revision)
        failure = self.observed.scores.get(revision.name)
        scorings = []
        if group:
            finding = Finding("Unknown", SCORING, f"Revision {revision.name} is scoring {self.texts.name}.")
            if isinstance(failure, Cause):
                message = f"Revision {revision.name} cannot score {self.texts.name}. {failure.message} {_WAY_OUT}"
                finding = Finding("False", failure.reason, message)
            host, key = group.pods[0]["status"]["podIP"], api_key(model, settings)
            scorings.append(ScoreTexts(revision=revision.name, host=host, api_key=key, texts=self.texts))
        elif needs_baseline and revision.last_failure and revision.last_failure.count > 1:
            message = f"The serving revision must score {self.texts.name}, but has no replica."
            finding = Finding("False", "BaselineDown", f"{message} {revision.last_failure.message} {_WAY_OUT}")
        else:
            message = f"Revision {revision.name} will score {self.texts.name} when a replica of it is ready."
            finding = Finding("Unknown", "AwaitingReplica", message)
        return Gate(finding=finding, is_open=False, needs_baseline=needs_baseline, scorings=scorings)

    def _figure(self, revision: Revision) -> str | None:
        score = revision.score
        return score.bits_per_byte if score and score.texts == self.texts.digest else None

    def _compare(self, revision: Revision, serving: Revision) -> Comparison | None:
        own, baseline = self._figure(revision), self._figure(serving)
        if own is None or baseline is None:
            return None
        return Comparison(
            texts=self.texts.name, bits_per_byte=own, serving_revision=serving.name, serving_bits_per_byte=baseline
        )

    def _is_within_limit(self, comparison: Comparison) -> bool:
        return _regression(comparison) <= self.limit


def _hold(status: Status, groups: list[Group]) -> None:
    """Without a baseline no revision starts, and none keeps the room that the serving one needs."""
    if (candidate := status.on_trial) is None:
        return
    placed = {group.revision for group in groups if group.phase >= Phase.STARTING and not group.has_old_key}
    if not {candidate.name, status.last_good_revision} <= placed or revisions.is_crowded_out(status, groups):
        candidate.awaits_baseline = True


def _stopped_for(revision: Revision | None, *reasons: str) -> Cause | None:
    failure = revision.last_failure if revision and revision.state == "Failed" else None
    return failure if failure and failure.reason in reasons else None


def _reopen(revision: Revision | None, *reasons: str) -> None:
    if revision and _stopped_for(revision, *reasons):
        revision.state = "Unproven"
        revision.last_failure = revision.comparison = None


def _regression(comparison: Comparison) -> float:
    """Rounded, so that a figure exactly at the limit passes."""
    return round(float(comparison.bits_per_byte) / float(comparison.serving_bits_per_byte) - 1, 9)


def _figures(revision: Revision, comparison: Comparison) -> str:
    return (
        f"On {comparison.texts}, revision {revision.name} costs {comparison.bits_per_byte} bits per byte, and "
        f"revision {comparison.serving_revision} costs {comparison.serving_bits_per_byte}: "
        f"{_regression(comparison):+.2%}."
    )
