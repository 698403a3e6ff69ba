"""A cluster in miniature around the operator's real `decide`: an API server, a scheduler and kubelets, on a fake clock.

The operator gets a pass only when something has changed or it asked for one, so a missing Recheck shows as a hang.
"""

import itertools
import json
from dataclasses import replace
from datetime import datetime, timedelta

from quantserve_operator.decision import actions
from quantserve_operator.decision.decide import decide
from quantserve_operator.decision.observed import (
    AdapterReport,
    CanaryCounts,
    Inspection,
    Observed,
    Refusal,
    Report,
    Tally,
)
from quantserve_operator.model import ADAPTERS, GROUP, REVISION, ROLE, SERVING, Key, Model
from quantserve_operator.status import Cause, Score
from quantserve_operator.texts import built_in_texts, read_config_map
from tests.support.operator import NOW, settings, summary

TICK = timedelta(seconds=10)
FULL = "0/9 nodes are available: 9 Insufficient nvidia.com/gpu."
GARBAGE = {"reason": "VerificationFailed", "message": "It costs 4 bits per byte."}
CRASH = {"reason": "RankFailed", "message": "Rank 1 died."}
OUTAGE = {"reason": "HubUnreachable", "message": "No answer."}
MISMATCH = {"reason": "InvalidCheckpoint", "message": "It matches no module."}
PASSED = Report(verification={"passed": True, "message": "Passed."})


def gate(limit):
    return {"maxRegression": limit, "textsFrom": {"configMapName": "texts"}}


def is_ready(pod):
    return {"type": "Ready", "status": "True"}.items() <= pod["status"]["conditions"][-1].items()


def has_ended(pod):
    return pod["status"].get("phase") == "Failed"


def label(pod, name):
    return pod["metadata"]["labels"].get(name)


def _parsed(reports):
    return [AdapterReport(**report) for report in reports]


class SimulatedCluster:
    """Each node holds one pod."""

    def __init__(self, room, **spec):
        self.now = NOW
        self.settings = settings()
        self.nodes = {f"node{index}": [] for index in range(room)}  # with their removal taints
        self.pods, self.support, self.jobs = [], {}, set()
        self.fates = {}  # revision -> the termination message that its pods die with
        self.unplaceable = {}  # revision -> why no node takes it
        self.hub_is_down = False
        self.autoscaler_is_adding = False
        self.is_queued = False
        self.quota = None  # of pods
        self.demand = 1  # replicas, if it autoscales
        self.verified = set()  # revisions of which a pod has proved its output
        self.texts = {"a.txt": "Some words."}  # the ConfigMap's entries, or None
        self.costs = {}  # revision -> its bits per byte as a multiple of the usual, or why it cannot score
        self.error_rates = {}  # revision -> the share of its requests that fail
        self.counts = CanaryCounts()  # the gateway's
        self.gateway_is_silent = False
        self.has_requests = True
        self.branches = {}  # adapter's source -> the commit that it now leads to
        self.adapter_fates = {}  # a source, or one with a revision or a pod's name -> why it is refused, or OUTAGE
        self.too_old = set()  # revisions whose image takes no adapters
        self.events = []
        self.started = []
        self.base_spec = {"model": "hf://org/model"} | spec
        self.body = {"metadata": {"name": "chat", "namespace": "team", "uid": "uid", "generation": 0}, "status": {}}
        self._nonces = map(str, itertools.count())
        self.restart_operator()
        self.first = self.apply()
        self.run()

    def apply(self, **changes):
        """Returns the revision's name."""
        self.body["spec"] = self.base_spec | changes
        self.body["metadata"]["generation"] += 1
        return self.model.revision_name

    def restart_operator(self):
        self._refusal, self._last_seen, self._recheck = None, None, False
        self._scorings, self._scores = [], {}

    def delete(self, pod):
        pod["metadata"].setdefault("deletionTimestamp", (self.now + TICK).isoformat())

    def end(self, pod, report):
        terminated = {"exitCode": 1, "message": json.dumps(report), "finishedAt": self.now.isoformat()}
        self.set_condition(pod, "Ready", False)
        pod["status"]["phase"] = "Failed"
        pod["status"]["containerStatuses"] = [{"name": "worker", "state": {"terminated": terminated}}]

    @property
    def model(self):
        return Model.parse(self.body)

    @property
    def status(self):
        return self.model.status

    def reason(self, kind):
        return self.status.condition(kind).reason

    @property
    def groups(self):
        """The pods of each group that is neither draining nor dead."""
        groups = {}
        for pod in self.pods:
            groups.setdefault(label(pod, GROUP), []).append(pod)
        return [
            pods
            for pods in groups.values()
            if not any("deletionTimestamp" in pod["metadata"] or has_ended(pod) for pod in pods)
        ]

    @property
    def serving(self):
        """The revision of each replica that the gateway would route to."""
        return [label(leader, REVISION) for leader in self.leaders]

    @property
    def leaders(self):
        """Those that the gateway would route to."""
        routed = self.body["status"].get("routedRevisions", [])
        return [pods[0] for pods in self.groups if all(map(is_ready, pods)) and label(pods[0], REVISION) in routed]

    def versions(self, adapter):
        """What each routed replica would answer with."""
        return [leader["held"].get(adapter) for leader in self.leaders]

    def run(self, ticks=120):
        self.ready_counts, self.live_counts, self.started = [], [], []
        for _ in range(ticks):
            self.reconcile()
            self.ready_counts.append(len(self.serving))
            self.live_counts.append(len(self.groups))
            self.advance()

    def snapshot(self):
        world = [self.body, self.pods, [*self.support.values()], self.nodes, sorted(self.jobs)]
        return json.dumps([*world, self.demand, self.texts, self.settings.worker_key.get_secret_value()])

    def reconcile(self, snapshot=None, stop_after=None):
        """A pass over `snapshot`, or the present. The operator dies after `stop_after` steps, a pod being one."""
        snapshot = snapshot or self.snapshot()
        if snapshot == self._last_seen and not self._recheck:
            return None
        body, *_ = world = json.loads(snapshot)
        decision = decide(self._observe(*world[:5]))
        self._refusal, self._last_seen = None, snapshot
        self._recheck = any(isinstance(action, actions.Recheck) for action in decision.actions)
        if (status := decision.status.to_json()) != body["status"]:
            if body != self.body:  # a conflict
                self._recheck = True
                return decision
            self.body["status"] = status
        self._scorings = [action for action in decision.actions if isinstance(action, actions.ScoreTexts)]
        self.events += [action.cause for action in decision.actions if isinstance(action, actions.Announce)]
        steps = (step for action in decision.actions for step in self._perform(action))
        for _ in itertools.islice(steps, stop_after):
            if self._refusal:
                self._recheck = True
                break
        return decision

    def advance(self):
        self.now += TICK
        self.pods = [pod for pod in self.pods if pod["metadata"].get("deletionTimestamp", "9") >= self.now.isoformat()]
        self._score()
        self._send_requests()
        for pod in self.pods:
            if is_ready(pod) and label(pod, REVISION) not in self.too_old:
                self._load_adapters(pod)
            if "deletionTimestamp" in pod["metadata"] or has_ended(pod) or is_ready(pod):
                continue
            if "nodeName" not in pod["spec"]:
                self._schedule(pod)
            elif self._is_complete(pod):
                self._load(pod)

    def _observe(self, body, pods, support, nodes, jobs):
        model = Model.parse(body)
        job = pod = None
        if model.revision_name in jobs:
            layout = model.spec.parallelism
            verdict = {"exitCode": 0, "message": json.dumps(summary(tensor=layout.tensor or 1))}
            job = {"metadata": {"name": "inspect"}}
            pod = {"status": {"containerStatuses": [{"name": "worker", "state": {"terminated": verdict}}]}}
        unreported = {revision.name for revision in model.status.revisions if revision.verification is None}
        return Observed(
            now=self.now,
            nonce=next(self._nonces),
            settings=self.settings,
            model=model,
            needed_replicas=self.demand if model.spec.autoscaling else model.spec.replicas,
            pods=pods,
            support=support,
            removal_taints=nodes,
            pods_awaiting_nodes=[pod["metadata"]["uid"] for pod in pods if self.autoscaler_is_adding],
            inspection=Inspection(job=job, pod=pod),
            reports={
                label(pod, REVISION): PASSED for pod in pods if is_ready(pod) and label(pod, REVISION) in unreported
            },
            refusal=self._refusal,
            adapter_reports={
                label(pod, GROUP): None if label(pod, REVISION) in self.too_old else _parsed(pod["reports"])
                for pod in pods
                if is_ready(pod) and label(pod, ROLE) == "leader"
            },
            texts=self._texts(model.spec.verification),
            scores=self._scores,
            canary_counts=[None if self.gateway_is_silent else self.counts],
        )

    def _texts(self, verification):
        if verification.max_regression is None:
            return None
        if verification.texts_from is None:
            return built_in_texts()
        return read_config_map("texts", None if self.texts is None else {"data": self.texts})

    def _score(self):
        """Longer texts cost more, so figures of different texts are far apart."""
        self._scores = {}
        for order in self._scorings:
            cost, usual = self.costs.get(order.revision, 1), len(order.texts.passages[0]) / 10
            if not isinstance(cost, Cause):
                cost = Score(texts=order.texts.digest, bits_per_byte=f"{usual * cost:.5g}")
            self._scores[order.revision] = cost
            self._recheck = True

    def _send_requests(self):
        if self.has_requests and (canary := self.body["status"].get("canary")):
            started_at = datetime.fromisoformat(canary["startedAt"])
            if self.counts.started_at != started_at:
                self.counts = CanaryCounts(started_at=started_at)
            for revision in set(self.serving):
                tally = self.counts.revisions.get(revision, Tally())
                errors = int((tally.requests + 10) * self.error_rates.get(revision, 0))
                self.counts.revisions[revision] = Tally(tally.requests + 10, errors)
                if revision == canary["revision"]:
                    self.counts = replace(self.counts, answered=tally.requests + 10 - errors, missed=errors)

    def _load_adapters(self, pod):
        """An entry takes one tick to resolve, and another to load."""
        entries = json.loads(pod["metadata"]["annotations"].get(ADAPTERS, "{}")).get("adapters", [])
        before, pod["reports"] = {(each["name"], each["id"]): each for each in pod["reports"]}, []
        pod["held"] = {each["name"]: pod["held"][each["name"]] for each in entries if each["name"] in pod["held"]}
        for entry in entries:
            name, source = entry["name"], entry["source"]
            report = before.get((name, entry["id"]))
            keys = (source, (source, label(pod, REVISION)), (source, pod["metadata"]["name"]))
            fate = next(filter(None, map(self.adapter_fates.get, keys)), None)
            if report is None or entry.get("version", report["version"]) != report["version"]:
                version = entry.get("version") or self.branches.get(source, source)
                report = {"name": name, "id": entry["id"], "state": "loading", "version": version}
            elif report["state"] == "loading" and fate:
                report |= fate | {"state": "loading" if fate == OUTAGE else "refused"}
            elif report["state"] == "loading":
                report |= {"state": "ready", "reason": None, "message": None}
                pod["held"][name] = report["version"]
            pod["reports"].append(report)

    def _perform(self, action):
        """Yields after each call to the API server."""
        match action:
            case actions.StartInspection():
                self.jobs.add(self.model.revision_name)
                yield
            case actions.Apply():
                self.support[action.body["kind"]] = action.body
                yield
            case actions.RetireGroup():
                for pod in self._find(action.pods):
                    self.delete(pod)
                    if "nodeName" not in pod["spec"] or has_ended(pod):
                        self.pods.remove(pod)
                    yield
            case actions.MarkServing():
                for pod in self._find(action.pods):
                    pod["metadata"]["labels"][SERVING] = "true"
                    yield
            case actions.SetAdapters():
                for pod in self._find([action.pod]):
                    pod["metadata"]["annotations"][ADAPTERS] = action.text
                yield
            case actions.StartGroup() if self.quota is not None and len(self.pods + action.pods) > self.quota:
                cause = Cause(reason="QuotaExceeded", message="exceeded quota: gpus")
                self._refusal = Refusal(cause=cause, revision=action.revision)
                yield
            case actions.StartGroup():
                self.started.append(action.revision)
                for pod in action.pods:
                    self._create(pod)
                    yield

    def _find(self, keys):
        return [pod for pod in self.pods if Key.of(pod) in keys]

    def _create(self, pod):
        """A mesh puts its proxy first. Only what the operator reads back is kept, which makes snapshots cheap."""
        metadata, (worker,) = pod["metadata"], pod["spec"]["containers"]
        env = [each for each in worker["env"] if each["name"] in ("QUANTSERVE_GROUP_SIZE", "QUANTSERVE_API_KEY")]
        stored = {
            "metadata": {name: metadata[name] for name in ("name", "namespace", "labels")},
            "spec": {"containers": [{"name": "proxy"}, {"name": "worker", "env": env}]},
            "status": {"conditions": [], "podIP": metadata["name"]},
            "reports": [],  # its process's, of adapters
            "held": {},
        }
        stored["metadata"]["annotations"] = {
            name: text for name, text in metadata["annotations"].items() if name == ADAPTERS
        }
        stored["spec"]["probe"] = worker.get("readinessProbe", {}).get("httpGet", {}).get("path")
        stored["metadata"] |= {"uid": metadata["name"], "creationTimestamp": self.now.isoformat()}
        self.set_condition(stored, "PodScheduled", False)
        self.pods.append(stored)

    def _schedule(self, pod):
        taken = {each["spec"].get("nodeName") for each in self.pods if not has_ended(each)}
        free = [name for name, taints in self.nodes.items() if name not in taken and not taints]
        why = self.unplaceable.get(label(pod, REVISION), None if free else FULL)
        if self.is_queued:
            pod["status"]["conditions"][0]["reason"] = "SchedulingGated"
        elif why:
            pod["status"]["conditions"][0] |= {"reason": "Unschedulable", "message": why}
        else:
            pod["spec"]["nodeName"] = free[0]
            self.set_condition(pod, "PodScheduled", True)
            # Only /health waits for verification. Under any other probe a leader would get traffic at once.
            self.set_condition(pod, "Ready", label(pod, ROLE) == "leader" and pod["spec"]["probe"] != "/health")

    def _is_complete(self, pod):
        size = int(pod["spec"]["containers"][1]["env"][0]["value"])
        return size == sum(label(each, GROUP) == label(pod, GROUP) and "nodeName" in each["spec"] for each in self.pods)

    def _load(self, pod):
        revision = label(pod, REVISION)
        if fate := OUTAGE if self.hub_is_down else self.fates.get(revision):
            self.end(pod, fate)
            return
        self.set_condition(pod, "Ready", True)
        if label(pod, ROLE) == "leader":
            self.verified.add(revision)

    def set_condition(self, pod, kind, holds):
        others = [each for each in pod["status"]["conditions"] if each["type"] != kind]
        condition = {"type": kind, "status": str(holds), "lastTransitionTime": self.now.isoformat()}
        pod["status"]["conditions"] = [*others, condition]
