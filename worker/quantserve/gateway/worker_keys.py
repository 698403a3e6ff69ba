"""The release's worker keys, from which each model's key derives. During a rotation there are several."""

from __future__ import annotations

import hashlib
import hmac
from collections.abc import Mapping

from quantserve.kube import Object

CURRENT = "key"  # the Secret's entry that new pods get


class WorkerKeys:
    def __init__(self) -> None:
        self.current = b""
        self._by_id: dict[str, bytes] = {}

    def update(self, entries: Mapping[str, bytes]) -> None:
        """A key that has left the Secret is still known, because pods that demand it may be serving."""
        self._by_id.update((_id_of(key), key) for key in entries.values())
        if entries.get(CURRENT, b"").strip():
            self.current = entries[CURRENT]

    def api_key(self, key_id: str, namespace: str, model: str) -> str:
        """Each model has its own, so the author of one cannot call another's pods."""
        return _derive(self._by_id.get(key_id, self.current), f"{namespace}/{model}")

    @property
    def salt_key(self) -> bytes:
        return hmac.digest(self.current, b"cache salt", "sha256")


def key_id_of(pod: Object) -> str:
    """Which worker key a pod was made with. The operator ends the name of the pod's Secret in it."""
    for container in pod["spec"]["containers"]:
        for variable in container.get("env", ()):
            if variable["name"] == "QUANTSERVE_API_KEY":
                return variable.get("valueFrom", {}).get("secretKeyRef", {}).get("name", "").rpartition("-")[2]
    return ""


def _id_of(key: bytes) -> str:
    return hashlib.sha256(_derive(key, "name").encode()).hexdigest()[:5]


def _derive(key: bytes, purpose: str) -> str:
    return hmac.new(key, purpose.encode(), "sha256").hexdigest()
