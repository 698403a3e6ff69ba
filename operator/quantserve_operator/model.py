"""One QuantModel as read from the API server, and the names and labels of what it owns."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import NamedTuple

from quantserve.kube import MODELS, Object
from quantserve_operator.spec import Spec, Template
from quantserve_operator.status import Status

MODEL = "quantserve.dev/model"
REVISION = "quantserve.dev/revision"
GROUP = "quantserve.dev/group"
ROLE = "quantserve.dev/role"  # leader, member or inspect
SERVING = "quantserve.dev/serving"  # on every pod of a group that has been ready
CLAIMS = "quantserve.dev/claims"  # a digest, on pods that must share a node because of them
ADAPTERS = "quantserve.dev/adapters"  # an annotation of a leader: those that it should hold
RESTARTED_AT = "quantserve.dev/restartedAt"

HTTP_PORT = 8000
GRPC_PORT = 8001


def digest(text: str, length: int) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:length]


class Key(NamedTuple):
    namespace: str
    name: str

    @classmethod
    def of(cls, body: Object) -> Key:
        return cls(body["metadata"]["namespace"], body["metadata"]["name"])

    def __str__(self) -> str:
        return f"{self.name}@{self.namespace}"


@dataclass(frozen=True)
class Model:
    key: Key
    uid: str
    generation: int
    spec: Spec
    template: Template
    status: Status

    @classmethod
    def parse(cls, body: Object) -> Model:
        metadata = body["metadata"]
        spec = Spec.model_validate(body["spec"])
        template = spec.template(metadata.get("annotations", {}).get(RESTARTED_AT))
        status = Status.model_validate(body.get("status", {}))
        return cls(Key.of(body), metadata["uid"], metadata["generation"], spec, template, status)

    @property
    def revision_name(self) -> str:
        return digest(self.template.canonical(), 8)

    @property
    def prefix(self) -> str:
        """A short DNS label. The uid keeps a model made anew clear of its namesake's dying children."""
        name = self.key.name.replace(".", "-")[:30]
        return f"{name if name[0].isalpha() else 'm' + name}-{digest(self.uid, 5)}"

    @property
    def reference(self) -> Object:
        return {"apiVersion": MODELS.api_version, "kind": "QuantModel", "name": self.key.name, "uid": self.uid}

    def child_metadata(self, name: str) -> Object:
        return {
            "name": name,
            "namespace": self.key.namespace,
            "labels": {"app.kubernetes.io/name": "quantserve", MODEL: self.key.name},
            "ownerReferences": [self.reference | {"controller": True}],
        }

    def owns(self, body: Object) -> bool:
        return any(owner["uid"] == self.uid for owner in body["metadata"].get("ownerReferences", []))
