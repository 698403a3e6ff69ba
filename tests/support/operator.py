"""Models, revisions and pods for the operator's tests."""

import json
from datetime import UTC, datetime
from pathlib import Path

from quantserve_operator.builders.pods import group_pods
from quantserve_operator.decision.inspection import pin
from quantserve_operator.decision.observed import Observed
from quantserve_operator.model import Model
from quantserve_operator.settings import Settings

NOW = datetime(2030, 1, 1, tzinfo=UTC)
EVERYTHING = {
    "accelerator": {"memory": "80GB"},
    "engine": {"chatTemplate": "{{ messages }}", "gpuMemoryUtilization": 0.9},
    "speculative": {"method": "NGram"},
    "verification": {
        "mode": "Warn",
        "maxKL": "0.2",
        "maxBitsPerByte": "3",
        "checks": [{"prompt": "a", "contains": "b"}],
    },
}


def settings(**changes):
    images = {"control_image": "control:1", "cpu_image": "cpu:1", "cuda_image": "cuda:1"}
    fields = {"namespace": "system", "names_config_map": "names", "demand_host": "demand", "worker_key": "secret"}
    fields["lease"] = "operator"
    return Settings(**images | fields | changes)


def model(name="chat", annotations=None, status=None, **spec):
    metadata = {"name": name, "namespace": "team", "uid": f"uid-{name}", "generation": 1}
    body = {"metadata": metadata | {"annotations": annotations or {}}, "spec": {"model": "hf://org/model"} | spec}
    return Model.parse(body | {"status": status.to_json() if status else {}})


def summary(**changes):
    """What `quantserve inspect` leaves in the termination log."""
    found = {"ok": True, "problems": [], "warnings": [], "formats": {"gptq": 14, "dense": 2}, "weight_bytes": 1 << 30}
    commits = {"model": "a" * 40, "tokenizer": "b" * 40, "draft": None}
    return found | {"commits": commits, "tensor": 1, "pipeline": 1, "smallest_layout": None} | changes


def revision(model, **found):
    layout = model.spec.parallelism
    found = {"tensor": layout.tensor or 1, "pipeline": layout.pipeline or 1} | found
    return pin(model, summary(**found), settings(), one_node=False)


def pods(model, group="g1", **changed_settings):
    return group_pods(model, revision(model), group, settings(**changed_settings))


def observed(model, **changes):
    return Observed(**{"now": NOW, "nonce": "n", "settings": settings(), "needed_replicas": 1} | changes, model=model)


def stored_models():
    """Written by the operator of release f998260. The annotation `command` has what it gave their pods."""
    return json.loads((Path(__file__).parents[1] / "operator/stored_by_f998260.json").read_text())
