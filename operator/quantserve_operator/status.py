"""A QuantModel's status, which is also all that the operator remembers of it."""

from __future__ import annotations

from datetime import datetime
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from quantserve.escaping import escape_controls
from quantserve_operator.record import Record
from quantserve_operator.spec import Template

Truth = Literal["True", "False", "Unknown"]
Printable = Annotated[str, AfterValidator(escape_controls)]  # it may quote a pod or a checkpoint, and kubectl prints it


class Cause(Record):
    reason: Printable
    message: Printable


class Failure(Cause):
    group: str
    time: datetime
    count: int


class Verdict(Record):
    passed: bool | None = None  # None: verification was skipped
    message: Printable


class Revision(Record):
    name: str
    state: Literal["Unproven", "Good", "Failed"] = "Unproven"
    image: str
    commits: dict[str, str] = Field(default_factory=dict)
    tensor: int
    pipeline: int
    pods: int
    format: str
    weight_bytes: int
    warnings: Printable | None = None
    verification: Verdict | None = None
    bits_per_byte: str | None = None
    all_reduce_gbps: str | None = None
    last_failure: Failure | None = None
    displaced_at: datetime | None = None
    one_node: bool = False
    template: str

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
    type: str
    status: Truth
    last_transition_time: datetime
    observed_generation: int


class Status(Record):
    observed_generation: int | None = None
    conditions: list[Condition] = Field(default_factory=list)
    replicas: int = 0
    ready_replicas: int = 0
    desired_replicas: int = 0
    selector: str | None = None
    served_names: list[str] = Field(default_factory=list)
    format: str | None = None
    layout: str | None = None
    current_revision: str | None = None
    last_good_revision: str | None = None
    revisions: list[Revision] = Field(default_factory=list)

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
