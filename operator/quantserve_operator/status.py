"""A QuantModel's status, which is also all that the operator remembers of it."""

from __future__ import annotations

from datetime import datetime
from typing import Annotated, Literal

from pydantic import AfterValidator

from quantserve.escaping import escape_controls
from quantserve_operator.record import Record, about
from quantserve_operator.spec import Template

Truth = Literal["True", "False", "Unknown"]
Printable = Annotated[str, AfterValidator(escape_controls)]  # it may quote a pod or a checkpoint, and kubectl prints it


class Cause(Record):
    reason: Printable = about("Why, in a word.")
    message: Printable = about("Why, in full.")


class Failure(Cause):
    group: str = about("The replica that failed.")
    time: datetime = about("When.")
    count: int = about("Failures in a row.")
    strikes: int = about("Those of them that count against the revision. Outages and lack of room do not.", 0)


class Verdict(Record):
    passed: bool | None = about("Whether the output was right; absent if verification was skipped.", None)
    message: Printable = about("The verdict in full.")


class Score(Record):
    texts: str = about("A digest of the texts.")
    bits_per_byte: str = about("What they cost it; lower is better.")


class Comparison(Record):
    texts: str = about("Which texts both revisions scored.")
    bits_per_byte: str = about("What they cost this revision.")
    serving_revision: str = about("The revision that served at the time.")
    serving_bits_per_byte: str = about("What they cost that one.")


class Revision(Record):
    name: str = about("A hash of what shapes the pods.")
    state: Literal["Unproven", "Good", "Failed"] = about(
        "Unproven until a replica is ready and any gate and canary are passed, then Good; or Failed, and given up.",
        "Unproven",
    )
    image: str = about("The pinned worker image.")
    command: list[str] | None = about("The pinned command, so that a later operator gives the image no new flag.", None)
    commits: dict[str, str] = about(
        "The pinned hub commits, or digests of an object store's files, of model, tokenizer and draft.", {}
    )
    tensor: int = about("Ranks that share each layer.")
    pipeline: int = about("Pipeline stages.")
    pods: int = about("Pods in a replica.")
    format: str = about("The commonest weight format.")
    weight_bytes: int = about("The weights of the largest rank.", format="int64")
    cache_bytes: int | None = about("On CPUs, the KV cache of the largest rank.", None, format="int64")
    download_bytes: int | None = about("The tensors that a replica downloads.", None, format="int64")
    warnings: Printable | None = about("What the inspection warned of.", None)
    verification: Verdict | None = about("What its first replica measured.", None)
    bits_per_byte: str | None = about("What plain English costs this revision; lower is better.", None)
    all_reduce_gbps: str | None = about("The measured all-reduce bandwidth between its ranks.", None)
    score: Score | None = about("Its latest figure on the regression gate's texts.", None)
    comparison: Comparison | None = about("The two figures by which the gate judged it.", None)
    awaits_baseline: bool | None = about("It starts once the serving revision has scored the gate's texts.", None)
    last_failure: Failure | None = about(
        "The latest failure of one of its replicas, until another becomes ready.", None
    )
    displaced_at: datetime | None = about(
        "When an older replica was taken down to make room for one of this revision.", None
    )
    displaced_group: str | None = about("That older replica.", None)
    one_node: bool = about("Its pods share a node, because one of their claims is ReadWriteOnce.", False)
    template: str = about("Internal: the part of the spec that shapes its pods.")

    @property
    def spec(self) -> Template:
        return Template.model_validate_json(self.template)

    @property
    def ranks_per_pod(self) -> int:
        return self.tensor * self.pipeline // self.pods

    @property
    def layout(self) -> str:
        return f"tp{self.tensor} pp{self.pipeline} on {self.pods} pod{'s' * (self.pods > 1)}"


class CanaryStatus(Record):
    revision: str = about("The revision on trial.")
    percent: int = about("Its share of the conversations.")
    started_at: datetime = about("Since when it has had a share.")
    ends_at: datetime | None = about("When it is due for promotion.", None)
    requests: int = about("The requests that the gateways have sent it.", 0, format="int64")
    errors: int = about("Those of them that it failed, even if another replica then answered.", 0, format="int64")
    other_requests: int = about("The serving revision's requests meanwhile.", 0, format="int64")
    other_errors: int = about("Its errors.", 0, format="int64")


class AdapterVersion(Record):
    id: str = about("A hash of its source and revision.")
    source: str = about("As in the spec.")
    revision: str | None = about("As in the spec.", None)
    version: Printable | None = about("The pinned hub commit, or the digest of its files.", None)


class AdapterRefusal(Cause):
    time: datetime = about("When.")
    replicas: list[str] = about("Those that refused it, as REVISION/GROUP.")


class AdapterStatus(AdapterVersion):
    name: str = about("The adapter's name.")
    state: Literal["Pending", "Loading", "Ready", "Refused", "Unsupported"] = about(
        "Pending while no replica is ready. Unsupported if the replicas are of an older release.", "Pending"
    )
    ready_replicas: int = about("Replicas that serve this version of it.", 0)
    reason: Printable | None = about("Why a replica does not, in a word.", None)
    message: Printable = about("How it stands, in full.", "")
    verified: bool = about("A replica has verified this version.", False)
    refusal: AdapterRefusal | None = about("The latest refusal of this version.", None)
    previous: AdapterVersion | None = about("The version that is served until this one has replaced it.", None)


class Condition(Cause):
    type: str = about("The condition's name.")
    status: Truth = about("Whether it holds.")
    last_transition_time: datetime = about("When status last changed.")
    observed_generation: int = about("The generation of the spec that it describes.")


class Status(Record):
    """What the operator last saw."""

    observed_generation: int | None = about("The generation of the spec that this status describes.", None)
    restarted_at: str | None = about("The annotation quantserve.dev/restartedAt that this status describes.", None)
    conditions: list[Condition] = about(
        "CheckpointValid, Scheduled, Verified, Progressing, Ready, and kstatus's Reconciling and Stalled. "
        "With those features, also RegressionGate and AdaptersReady.",
        [],
        key="type",
    )
    replicas: int = about("Replicas that exist and are not draining.", 0)
    ready_replicas: int = about("Replicas that take requests.", 0)
    desired_replicas: int = about("Replicas that spec.replicas or autoscaling asks for.", 0)
    selector: str | None = about("Selects one pod, the leader, of each replica; for autoscalers.", None)
    served_names: list[str] = about("The names that this model holds at the gateway.", [])
    adapter_names: list[str] | None = about("The names that its adapters hold at the gateway.", None)
    given_up_names: list[str] | None = about(
        "Served names that it dropped, and takes back if it claims them again.", None
    )
    names_dropped_at: datetime | None = about("When the spec dropped a served name that no other model claims.", None)
    format: str | None = about("The commonest weight format.", None)
    layout: str | None = about("Ranks and pods of one replica.", None)
    current_revision: str | None = about("The revision that the spec describes.", None)
    last_good_revision: str | None = about("The latest revision that became Good.", None)
    routed_revisions: list[str] | None = about("The revisions whose replicas the gateway may send requests to.", None)
    canary: CanaryStatus | None = about("The canary, while one runs.", None)
    ready_adapters: str | None = about("Adapters that are ready, of those in the spec.", None)
    adapters: list[AdapterStatus] | None = about("How each adapter of the spec stands.", None, key="name")
    revisions: list[Revision] = about(
        "The current and the last good revision, any other that still has pods, and a few before them.", [], key="name"
    )

    def revision(self, name: str | None) -> Revision | None:
        return next((revision for revision in self.revisions if revision.name == name), None)

    def condition(self, kind: str) -> Condition | None:
        return next((condition for condition in self.conditions if condition.type == kind), None)

    @property
    def current(self) -> Revision | None:
        """None until the spec has passed its inspection."""
        return self.revision(self.current_revision)

    @property
    def last_good(self) -> Revision | None:
        return self.revision(self.last_good_revision)

    @property
    def wanted(self) -> Revision | None:
        """The revision that every replica should come to run."""
        current = self.current
        return current if current and current.state != "Failed" and not current.awaits_baseline else self.last_good

    @property
    def on_trial(self) -> Revision | None:
        """The current revision, while it has yet to take over from a good one."""
        current = self.current
        return current if current and current.state == "Unproven" and self.last_good else None
