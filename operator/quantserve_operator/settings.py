"""What the chart tells the operator."""

from __future__ import annotations

from pydantic import ConfigDict, Field, SecretStr

from quantserve.kube import Object
from quantserve_operator.record import Record


class Allowances(Record):
    host_path: bool = False
    rdma: bool = False
    service_accounts: list[str] = Field(default_factory=list)
    privileged: bool = False


class Settings(Record):
    model_config = ConfigDict(hide_input_in_errors=True)  # the input holds the worker key

    namespace: str
    watch_namespaces: list[str] = Field(default_factory=list)
    control_image: str
    cpu_image: str
    cuda_image: str
    pull_policy: str = "IfNotPresent"
    pull_secrets: list[str] = Field(default_factory=list)
    pod_template: Object = Field(default_factory=dict)
    allow: Allowances = Allowances()
    network_policies: bool = True
    max_inspections: int = 4
    inspect_resources: Object = Field(default_factory=dict)
    room_wait_seconds: int = 120
    openshift: bool = False
    names_config_map: str
    lease: str
    demand_host: str
    worker_key: SecretStr
    pod_ip: str = ""  # the operator's own

    @property
    def ipv6(self) -> bool:
        """Whether a pod's first address, by which the gateway calls it, is an IPv6 one."""
        return ":" in self.pod_ip

    @property
    def scopes(self) -> list[str | None]:
        """The namespaces to list objects in; None stands for all."""
        return [*self.watch_namespaces] or [None]
