"""Checks a checkpoint in a Job, before any worker pod exists, and pins what it found as a revision."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime, timedelta

from quantserve.errors import CheckpointError, Problem
from quantserve.kube import Object
from quantserve_operator.builders import command
from quantserve_operator.builders.overlay import CONTAINER
from quantserve_operator.builders.pods import inspect_job, worker_image
from quantserve_operator.builders.policy import check_pod_template
from quantserve_operator.decision import pod_state
from quantserve_operator.decision.actions import StartInspection
from quantserve_operator.decision.conditions import Finding
from quantserve_operator.decision.observed import Inspection, Observed
from quantserve_operator.decision.wording import in_fields
from quantserve_operator.model import Model
from quantserve_operator.settings import Settings
from quantserve_operator.spec import Rollout, SpecError
from quantserve_operator.status import Revision, Status

# A Job keeps others waiting only so long: it may be stuck, or on a long download.
START_TIME = timedelta(seconds=60)
_TURN = timedelta(minutes=10)
_RUNNING = Finding("Unknown", "Inspecting", "A Job is checking the checkpoint.")
_WAITING = Finding("Unknown", "Inspecting", "Waiting for other inspections to finish.")


def advance(observed: Observed, status: Status) -> tuple[Finding | None, list[StartInspection]]:
    """Adds the spec's revision to `status`, or says why it cannot yet."""
    model, seen = observed.model, observed.inspection
    if status.current is not None:
        return None, []
    if seen is None:
        return _unless_failed_before(model, _RUNNING), []
    if observed.refusal and observed.refusal.revision is None:
        return Finding.against(observed.refusal.cause), []
    try:
        job = job_for(model, observed.settings, seen.claims)
        _check_sharing(model, seen)
        if seen.job is None:
            finding = _RUNNING if seen.slot_is_free else _WAITING
            return _unless_failed_before(model, finding), [StartInspection(job=job)]
        summary = _summary(seen.job, seen.pod, model.spec.rollout, observed.now)
        if isinstance(summary, Finding):
            return _unless_failed_before(model, summary), []
        one_node = any(map(_is_for_one_node, seen.claims.values()))
        status.revisions.append(pin(model, summary, observed.settings, one_node))
        return None, []
    except SpecError as error:
        return Finding("False", error.reason, str(error)), []


def job_for(model: Model, settings: Settings, claims: Mapping[str, Object]) -> Object:
    """Raises SpecError if the spec does not deserve one."""
    template = model.template
    check_pod_template(template, settings.allow)
    command.check_extra_args(template)
    if missing := [name for name in command.claims(template) if name not in claims]:
        raise SpecError("ClaimNotFound", f"There is no PersistentVolumeClaim {missing[0]} in this namespace.")

    # Such a claim may bind to the node or zone of its first pod. That must be a worker, which then downloads.
    cache = claims[template.cache.claim_name] if template.cache else None
    if cache and _is_for_one_node(cache) and not cache["spec"].get("volumeName"):
        template = template.model_copy(update={"cache": None})
    one_node = any(_is_for_one_node(claims[name]) for name in command.claims(template))
    try:
        return inspect_job(replace(model, template=template), settings, one_node)
    except (AttributeError, TypeError, ValueError) as error:  # the CRD does not spell out a pod's whole schema
        raise SpecError("InvalidSpec", f"podTemplate is not shaped like a pod template: {error}.") from None


def holds_a_slot(job: Object, now: datetime) -> bool:
    limit = _TURN if job["status"].get("ready") else START_TIME
    return not has_ended(job) and now - pod_state.created(job) < limit


def has_ended(job: Object) -> bool:
    status = job.get("status", {})
    return bool(status.get("succeeded") or status.get("failed"))


def is_held_by_a_sidecar(pod: Object) -> bool:
    """The inspection is over, but another container keeps its Job from ending and so from expiring."""
    states = {each["name"]: each.get("state", {}) for each in pod.get("status", {}).get("containerStatuses", [])}
    is_over = "terminated" in states.get(CONTAINER, {})
    is_told = pod["spec"].get("activeDeadlineSeconds") == 1
    return is_over and not is_told and any("terminated" not in state for state in states.values())


def pin(model: Model, summary: Object, settings: Settings, one_node: bool) -> Revision:
    """Makes a revision of what `quantserve inspect` reported, or raises its problems."""
    template, problems, layout = model.template, summary["problems"], summary
    codes = [problem["code"] for problem in problems]
    free_layout = template.parallelism.tensor is None and template.parallelism.pipeline is None
    if free_layout and summary.get("smallest_layout") and set(codes) <= {"does_not_fit"}:
        layout = summary["smallest_layout"]
    elif not summary["ok"]:
        error = CheckpointError(Problem(**problem) for problem in problems)
        raise SpecError(error.reason, in_fields(str(error).replace("\n", " ")))

    ranks = layout["tensor"] * layout["pipeline"]
    inspected_ranks = summary["tensor"] * summary["pipeline"]
    formats = summary["formats"]
    revision = Revision(
        name=model.revision_name,
        image=worker_image(template, settings),
        commits={part: commit for part, commit in summary["commits"].items() if commit},
        tensor=layout["tensor"],
        pipeline=layout["pipeline"],
        pods=template.pods_for(ranks),
        format=max(formats, key=formats.get),
        weight_bytes=summary["weight_bytes"] * inspected_ranks // ranks,
        cache_bytes=summary.get("cache_bytes", 0) * inspected_ranks // ranks or None,
        download_bytes=summary.get("download_bytes") or None,
        warnings=in_fields(" ".join(warning["message"] for warning in summary["warnings"])) or None,
        one_node=one_node,
        template=template.canonical(),
    )
    revision.command = command.serve_command(model.key, revision, ipv6=settings.ipv6)
    return revision


def _unless_failed_before(model: Model, finding: Finding) -> Finding:
    """While a failed inspection is tried again, its cause stands until it is disproved."""
    before = model.status.condition("CheckpointValid")
    second_try = model.status.current_revision == model.revision_name and finding in (_RUNNING, _WAITING)
    return Finding.against(before) if second_try and before and before.status == "False" else finding


def _is_for_one_node(claim: Object) -> bool:
    return not {"ReadWriteMany", "ReadOnlyMany"} & set(claim["spec"]["accessModes"])


def _check_sharing(model: Model, seen: Inspection) -> None:
    layout = model.template.parallelism
    pods = model.template.pods_for((layout.tensor or 1) * (layout.pipeline or 1))
    pods *= model.spec.autoscaling.max_replicas if model.spec.autoscaling else model.spec.replicas
    for name, claim in seen.claims.items():
        modes = claim["spec"]["accessModes"]
        if pods > 1 and _is_for_one_node(claim) and ("ReadWriteOnce" not in modes or seen.several_nodes):
            problem = f"The claim {name} is {modes[0]}, so {pods} pods on several nodes cannot mount it."
            raise SpecError("ClaimNotShared", f"{problem} Use a ReadWriteMany claim.")


def _summary(job: Object, pod: Object | None, rollout: Rollout, now: datetime) -> Object | Finding:
    name = job["metadata"]["name"]
    if "deletionTimestamp" in job["metadata"]:  # it has expired, and its pod goes first
        return _RUNNING
    if pod is None:
        if job["spec"].get("suspend"):
            return Finding("Unknown", pod_state.QUEUED, f"The Job {name} waits to be admitted by its queue.")
        started = datetime.fromisoformat(job["status"].get("startTime") or job["metadata"]["creationTimestamp"])
        if has_ended(job) or now - started > START_TIME:
            raise SpecError("InspectionFailed", f"The Job has no pod. See `kubectl describe job {name}`.")
    elif "ok" in (summary := pod_state.termination_message(pod)):
        return summary
    elif pod_state.ending(pod) is not None:
        raise SpecError("InspectionFailed", pod_state.cause_of_death(pod).message)
    elif obstacle := pod_state.obstacle(pod, now):
        is_late = (now - pod_state.created(pod)).total_seconds() > rollout.progress_deadline_seconds
        if is_late and obstacle.reason != pod_state.QUEUED:  # it is left to go on, but the rollout shows as failed
            return Finding.against(obstacle)
        return Finding("Unknown", obstacle.reason, obstacle.message)
    return _RUNNING
