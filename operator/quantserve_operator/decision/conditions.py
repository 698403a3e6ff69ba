"""Says in conditions how a model stands. Worked out afresh from the pods each time."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime

from quantserve_operator.decision.groups import ROOM_IS_COMING, Group, Phase
from quantserve_operator.decision.pod_state import OUTAGES
from quantserve_operator.decision.revisions import (
    DEADLINE_EXCEEDED,
    UNPLACED,
    VERIFICATION_FAILED,
    is_exhausted,
)
from quantserve_operator.decision.served_names import Settlement
from quantserve_operator.model import RESTARTED_AT, Model
from quantserve_operator.status import Cause, Condition, Status, Truth

SCORING = "Scoring"
LOADING_ADAPTERS = "LoadingAdapters"
ADAPTER_REFUSED = "AdapterRefused"
REPLICA_TOO_OLD = "ReplicaTooOld"
_ADAPTERS_UNDONE = (LOADING_ADAPTERS, ADAPTER_REFUSED, REPLICA_TOO_OLD)


@dataclass(frozen=True)
class Finding:
    status: Truth
    reason: str
    message: str

    @classmethod
    def against(cls, cause: Cause) -> Finding:
        return cls("False", cause.reason, cause.message)


@dataclass(frozen=True, kw_only=True)
class Situation:
    model: Model  # with the status that it had
    status: Status
    groups: list[Group]  # the live ones
    inspection: Finding | None  # None once the current revision has passed
    gate: Finding | None  # None without one, as are the next two
    canary: Finding | None
    adapters: Finding | None
    blocked: bool
    names: Settlement
    now: datetime

    def conditions(self) -> list[Condition]:
        findings = {
            "CheckpointValid": self._checkpoint_valid(),
            "Scheduled": self._scheduled(),
            "Verified": self._verified(),
            "RegressionGate": self.gate,
            "AdaptersReady": self.adapters,
            "Progressing": self._progressing(),
            "Ready": self._with_names(self._ready()),
            **self._kstatus(),
        }
        return [self._condition(kind, finding) for kind, finding in findings.items() if finding]

    def _condition(self, kind: str, finding: Finding) -> Condition:
        before = self.model.status.condition(kind)
        return Condition(
            type=kind,
            status=finding.status,
            reason=finding.reason,
            message=finding.message.strip(),
            last_transition_time=before.last_transition_time
            if before and before.status == finding.status
            else self.now,
            observed_generation=self.model.generation,
        )

    def _checkpoint_valid(self) -> Finding:
        if self.inspection:
            return self.inspection
        current = self.status.current
        assert current is not None
        return Finding("True", "Inspected", f"{current.format}, {current.layout}. {current.warnings or ''}")

    def _scheduled(self) -> Finding:
        wanted, trouble = self.status.wanted, self._trouble(Phase.PENDING)
        if trouble and trouble.reason in {*UNPLACED, *ROOM_IS_COMING, "PodRejected", "SupportRejected"}:
            if wanted and wanted.one_node and "affinity" in trouble.message:
                why = "A ReadWriteOnce claim keeps all pods on one node; use ReadWriteMany."
                return Finding("False", "ClaimNotShared", f"{why} {trouble.message}")
            return Finding.against(trouble)
        if not self.groups:
            return Finding("Unknown", "NoPods", "There is no pod to place.")
        if any(group.phase == Phase.PENDING for group in self.groups):
            return Finding("Unknown", "Placing", "Waiting for the scheduler.")
        return Finding("True", "Placed", "Every pod has a node.")

    def _verified(self) -> Finding:
        current = self.status.current
        if current and (current.state == "Good" or current.verification):
            verdict = current.verification
            if current.spec.verification.mode == "Skip":
                return Finding("Unknown", "Skipped", "verification.mode is Skip.")
            if verdict and verdict.passed is None:
                return Finding("Unknown", "Skipped", "The replica did not verify its output. See engine.extraArgs.")
            if verdict and verdict.passed is False:
                return Finding("False", VERIFICATION_FAILED, f"Serving anyway, as the mode is Warn. {verdict.message}")
            if verdict or current.spec.verification.mode == "Enforce":
                cost = f"English costs it {current.bits_per_byte} bits per byte." if current.bits_per_byte else ""
                return Finding("True", "Passed", f"A replica proved its output. {cost}")
        elif current and current.last_failure and current.last_failure.reason == VERIFICATION_FAILED:
            return Finding.against(current.last_failure)
        return Finding("Unknown", "NotYetVerified", "No replica of this revision has reported.")

    def _progressing(self) -> Finding:
        current = self.status.current
        if current is None:
            assert self.inspection is not None
            if self.inspection.status == "False":
                return Finding("False", "RolloutFailed", self.inspection.message)
            return Finding("True", "Inspecting", self.inspection.message)
        if current.state == "Failed" and current.last_failure:
            why = f"{current.last_failure.reason}: {current.last_failure.message.strip()}"
            retry = f"Change the spec, or the annotation {RESTARTED_AT}, to try again."
            return Finding("False", "RolloutFailed", f"Revision {current.name} is given up. {why} {retry}")
        if held := self._held_by_gate():
            return held
        if self.canary and self.status.canary:
            return self.canary
        if self.blocked:
            newcomer = "a replica with the new worker key"
            if any(group.revision != current.name for group in self.groups):
                newcomer = "the new revision"
            message = (
                f"There is no room for {newcomer} beside the only replica. "
                "Add capacity, or set rollout.allowDowntime to replace it in place."
            )
            return Finding("False", "RolloutBlocked", message)

        desired = self.status.desired_replicas
        done = [group for group in self.groups if group.ready and group.can_stay_as(current.name)]
        if len(done) == len(self.groups) == desired and (current.state == "Good" or self.model.spec.stopped):
            return Finding("False", "Complete", "Nothing is left to do.")
        trouble = self._trouble()
        message = f"{len(done)} of {desired} replicas of revision {current.name} are ready. "
        message += trouble.message if trouble else ""
        deadline = self.model.spec.rollout.progress_deadline_seconds
        waiting = [group for group in self.groups if not group.ready and not group.served and not group.awaits_room]
        if any((self.now - group.since).total_seconds() > deadline for group in waiting):
            return Finding("False", DEADLINE_EXCEEDED, message)
        rolling = current.state == "Unproven" or any(not group.can_stay_as(current.name) for group in self.groups)
        return Finding("True", "RollingOut" if rolling else "Scaling", message)

    def _held_by_gate(self) -> Finding | None:
        candidate = self.status.on_trial
        if candidate is None or self.gate is None or self.model.spec.stopped:
            return None
        if self.gate.status == "False":
            return Finding("False", "RolloutBlocked", f"Revision {candidate.name} gets no traffic. {self.gate.message}")
        if self.gate.reason == SCORING or (candidate.awaits_baseline and not self.blocked):
            return Finding("True", SCORING, self.gate.message)
        return None

    def _kstatus(self) -> dict[str, Finding]:
        """The two conditions by which Flux and others tell work in progress, and work that has failed."""
        progress, wanted = self._progressing(), self.status.wanted
        cause = Cause(reason=progress.reason, message=progress.message)
        working = progress.status == "True"
        stalled = progress.status == "False" and progress.reason != "Complete"
        if self.inspection and self.inspection.reason in OUTAGES:
            cause = Cause(reason=self.inspection.reason, message=self.inspection.message)
            working, stalled = True, False
        elif working and not self.inspection and wanted and wanted.last_failure and is_exhausted(wanted.last_failure):
            cause = wanted.last_failure  # it is tried for ever, as there is nothing to fall back on
            working, stalled = False, True
        elif self.names.won and not working and not stalled:
            cause = Cause(reason="TakingName", message=f"The name {self.names.won[0].name} is passing to this model.")
            working = True
        elif self.adapters and self.adapters.reason in _ADAPTERS_UNDONE and not working and not stalled:
            cause = Cause(reason=self.adapters.reason, message=self.adapters.message)
            stalled = self.adapters.status == "False"
            working = not stalled

        def finding(holds: bool) -> Finding:
            return Finding("True", cause.reason, cause.message) if holds else Finding("False", cause.reason, "")

        return {"Reconciling": finding(working), "Stalled": finding(stalled)}

    def _ready(self) -> Finding:
        status, progress, trouble = self.status, self._progressing(), self._trouble()
        if self.model.spec.stopped:
            return Finding("False", "Stopped", "spec.replicas is 0.")
        if status.ready_replicas:
            count = f"{status.ready_replicas} of {status.desired_replicas} replicas are ready."
            if progress.reason in ("RolloutFailed", "RolloutBlocked"):
                return Finding("True", "ServingPreviousRevision", f"{count} {progress.message}")
            if status.ready_replicas < status.desired_replicas and trouble:
                return Finding("True", "Degraded", f"{count} {trouble.message}")
            return Finding("True", "Serving", count)
        if status.last_good and status.desired_replicas == 0:
            return Finding("True", "ScaledToZero", "Asleep. A request wakes it.")
        if trouble:
            return Finding.against(trouble)
        if status.wanted is None:
            current = status.current
            if current and current.last_failure:
                return Finding.against(current.last_failure)
            return Finding("False", self._checkpoint_valid().reason, self._checkpoint_valid().message)
        before = self.model.status.condition("Ready")
        if (
            before
            and before.status == "True"
            and (self.model.status.desired_replicas == 0 or before.reason == "Waking")
        ):
            return Finding("True", "Waking", "A replica is starting. The gateway holds requests meanwhile.")
        return Finding("False", "Starting", "A replica is loading the model and verifying its output.")

    def _with_names(self, ready: Finding) -> Finding:
        reason = "NameTaken" if self.names.refused and ready.reason == "Serving" else ready.reason
        return Finding(ready.status, reason, " ".join([ready.message, *self.names.refused]))

    def _trouble(self, phase: Phase | None = None) -> Cause | None:
        """What holds up a group now, or else what the last one died of."""
        present = (group.trouble for group in self.groups if group.trouble and phase in (None, group.phase))
        wanted = self.status.wanted
        past = wanted.last_failure if wanted and not self.model.spec.stopped else None
        if past and past.reason in UNPLACED and self._all_placed():
            past = None
        return next(present, past)

    def _all_placed(self) -> bool:
        placed = [group for group in self.groups if group.phase > Phase.PENDING]
        return sum(group.revision == self.status.current_revision for group in placed) >= self.status.desired_replicas
