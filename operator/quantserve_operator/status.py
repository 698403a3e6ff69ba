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


class Revision(Record):
    name: str = about("A hash of what shapes the pods.")
    state: Literal["Unproven", "Good", "Failed"] = about(
        "Unproven until a replica is ready, then Good; or Failed, and not tried again.", "Unproven"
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
        "CheckpointValid, Scheduled, Verified, Progressing, Ready, and kstatus's Reconciling and Stalled.",
        [],
        key="type",
    )
    replicas: int = about("Replicas that exist and are not draining.", 0)
    ready_replicas: int = about("Replicas that take requests.", 0)
    desired_replicas: int = about("Replicas that spec.replicas or autoscaling asks for.", 0)
    selector: str | None = about("Selects one pod, the leader, of each replica; for autoscalers.", None)
    served_names: list[str] = about("The names that this model holds at the gateway.", [])
    given_up_names: list[str] | None = about(
        "Served names that it dropped, and takes back if it claims them again.", None
    )
    names_dropped_at: datetime | None = about("When the spec dropped a served name that no other model claims.", None)
    format: str | None = about("The commonest weight format.", None)
    layout: str | None = about("Ranks and pods of one replica.", None)
    current_revision: str | None = about("The revision that the spec describes.", None)
    last_good_revision: str | None = about("The latest revision that became ready.", None)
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
        return self.current if self.current and self.current.state != "Failed" else self.last_good
