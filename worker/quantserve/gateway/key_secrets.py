"""Makes the release's keys in the cluster, so that the chart holds none and renders the same every time."""

from __future__ import annotations

import base64
import json
import logging
import secrets
from collections.abc import Callable, Mapping, Sequence

from quantserve.gateway.worker_keys import CURRENT
from quantserve.kube import Kind, Kube, Object

log = logging.getLogger(__name__)

SECRETS = Kind("v1", "secrets")
SERVICES = Kind("v1", "services")
LISTED = "quantserve.dev/listed-keys"  # the entries that the chart's values had last time
INSTALL = "quantserve.dev/install"  # the uid that the gateway's Service had then. A reinstall changes it
# The chart does not render these Secrets, and earlier releases did. No tool may take them for leftovers.
_KEEP = {
    "helm.sh/resource-policy": "keep",
    "argocd.argoproj.io/sync-options": "Prune=false,Delete=false",
    "argocd.argoproj.io/compare-options": "IgnoreExtraneous",
}

Entries = dict[str, str]  # in base64, as a Secret holds them


async def ensure_worker_key(kube: Kube, namespace: str, name: str) -> None:
    def entries(old: Entries, _: Object) -> Entries:
        return old | {CURRENT: old.get(CURRENT) or _new_key()}

    await _write(kube, namespace, name, entries, {})


async def ensure_client_keys(kube: Kube, namespace: str, name: str, wanted: Sequence[str], service: str) -> None:
    found = await kube.get(SERVICES, namespace, service)
    install = found["metadata"]["uid"] if found else ""

    def entries(old: Entries, metadata: Object) -> Entries:
        return client_entries(old, wanted, last_listed(metadata, install))

    await _write(kube, namespace, name, entries, {LISTED: json.dumps(list(wanted)), INSTALL: install})


def last_listed(metadata: Object, install: str) -> list[str]:
    """The entries that this install's values had. A new install has lost those values, so it revokes no key.

    Helm's hook runs before there is a Service, and `kubectl apply` makes a new one first.
    """
    annotations = metadata.get("annotations", {})
    if not install or annotations.get(INSTALL, "") not in ("", install):
        return []
    if LISTED in annotations:
        return json.loads(annotations[LISTED])
    # An earlier release rendered this Secret. Whoever wrote its labels wrote the listed entries, and no others.
    writers = [each.get("fieldsV1", {}) for each in metadata.get("managedFields", ())]
    charts = [
        each for each in writers if "f:app.kubernetes.io/managed-by" in each.get("f:metadata", {}).get("f:labels", {})
    ]
    return [field.removeprefix("f:") for each in charts for field in each.get("f:data", {}) if field != "."]


def client_entries(old: Entries, wanted: Sequence[str], listed_before: Sequence[str]) -> Entries:
    """An entry is NAME or NAME.NAMESPACE[.NAMESPACE]. A key stays the same when the values change its scope."""
    entries = dict(old)
    for entry in wanted:
        if entry not in entries:
            namesakes = [each for each in entries if _name_of(each) == _name_of(entry)]
            namesakes = [each for each in namesakes if each in listed_before or _is_within(entry, each)]
            namesakes.sort(key=lambda each: each not in listed_before)
            entries[entry] = entries.pop(namesakes[0]) if namesakes else _new_key("qs-")
    for entry in sorted(entries.keys() - wanted):
        if entry in listed_before:
            del entries[entry]
            log.info("Revoked the key %s", entry)
        else:
            log.warning("The key %s is not in gateway.auth.keys, and stays valid. To revoke it, delete it.", entry)
    return entries


async def _write(
    kube: Kube,
    namespace: str,
    name: str,
    entries: Callable[[Entries, Object], Entries],
    annotations: Mapping[str, str],
) -> None:
    """It fails if somebody else writes the Secret meanwhile, and the Job then tries again."""
    found = await kube.get(SECRETS, namespace, name)
    secret: Object = found or {"metadata": {"name": name, "labels": {"app.kubernetes.io/name": "quantserve"}}}
    old_annotations = secret["metadata"].get("annotations", {})
    secret["data"] = entries(secret.get("data", {}), secret["metadata"])
    secret["metadata"]["annotations"] = {**old_annotations, **_KEEP, **annotations}
    if found is None:
        await kube.call("POST", SECRETS.path(namespace), secret)
    else:
        await kube.call("PUT", SECRETS.path(namespace, name), secret)
    log.info("The Secret %s has %s", name, ", ".join(sorted(secret["data"])))


def _name_of(entry: str) -> str:
    return entry.partition(".")[0]


def _is_within(entry: str, other: str) -> bool:
    """Whether it opens no namespace that the other does not."""
    namespaces, others = set(entry.split(".")[1:]), set(other.split(".")[1:])
    return not others or (bool(namespaces) and namespaces <= others)


def _new_key(prefix: str = "") -> str:
    return base64.b64encode((prefix + secrets.token_hex(24)).encode()).decode()
