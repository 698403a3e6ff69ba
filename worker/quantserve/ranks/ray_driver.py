"""The helper behind `RayLauncher`: it takes a placement group and keeps an actor running for each rank."""

from __future__ import annotations

import logging
import os
from typing import Any

from quantserve.ranks.launcher import read_from_parent, tell_parent
from quantserve.ranks.ray_sandbox import ALL_CORES, ALL_GPUS, OBJECT_STORE_BYTES, RaySandbox

_PLACEMENT_SECONDS = 120
_POD_ARRIVAL_SECONDS = 3600  # other pods may still be waiting for a node, or pulling their image
_PASSED_ON = ("QUANTSERVE_EXCLUDE_KERNELS",)  # from the leader's environment to ranks on a user's cluster


class RankActor:
    def run(self, leader: tuple[str, int], key: str, index: int, device: str, home: str | None) -> None:
        import ray

        if home is not None:
            os.environ["HOME"] = home  # the model and kernel caches live in the real one
        if device == "cuda":
            gpu = str(ray.get_gpu_ids()[0])
            if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
                gpu = str(visible.split(",").index(gpu))  # torch numbers only the visible ones
            device = f"cuda:{gpu}"

        from quantserve.ranks.service import serve_rank

        serve_rank(leader, key, index, device)


def main() -> None:
    spec = read_from_parent()
    sandbox = RaySandbox(spec["leader"][0], own_cluster=not spec["address"])
    try:
        _connect(spec)
        _run_ranks(spec, _reserve(spec), sandbox)
    except Exception as error:
        tell_parent(error=f"Ray could not run the ranks: {error}")
    sandbox.leave(1)


def _connect(spec: dict[str, Any]) -> None:
    """Join the user's cluster, or start one and tell the leader where it is."""
    import ray

    if spec["address"]:
        # A lone rank sees only its own device, since torch can number only one of a node's MIG slices.
        variables = ALL_CORES | ALL_GPUS if spec["ranks"] > 1 else dict(ALL_CORES)
        variables |= {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        ray.init(spec["address"], logging_level=logging.ERROR, runtime_env={"env_vars": variables})
        return
    own_ranks = spec["ranks"] // spec["nodes"]
    on_gpu = spec["device"] == "cuda"
    context = ray.init(
        "local",
        num_cpus=own_ranks,
        num_gpus=None if on_gpu else 0,
        object_store_memory=OBJECT_STORE_BYTES,
        include_dashboard=False,
        logging_level=logging.ERROR,
        _node_ip_address=spec["leader"][0],
    )
    if on_gpu and (found := ray.cluster_resources().get("GPU", 0)) < own_ranks:
        raise RuntimeError(f"{own_ranks} GPUs are needed here and {found:g} are visible. Use fewer ranks.")
    tell_parent(address=context.address_info["gcs_address"])


def _bundle(spec: dict[str, Any]) -> dict[str, int]:
    """What one rank takes."""
    if spec["device"] == "cuda":
        return {"CPU": 1, "GPU": 1}
    return {"CPU": 1}


def _reserve(spec: dict[str, Any]) -> Any:
    """A placement group with a bundle for each rank."""
    import ray

    bundle = _bundle(spec)
    group = ray.util.placement_group([bundle] * spec["ranks"], strategy="PACK")
    timeout = _POD_ARRIVAL_SECONDS if spec["nodes"] > 1 else _PLACEMENT_SECONDS
    if not group.wait(timeout):
        raise RuntimeError(
            f"{spec['ranks']} times {bundle} did not come free in {timeout} s; the cluster has "
            f"{ray.available_resources()}. Add nodes, or use fewer ranks."
        )
    return group


def _run_ranks(spec: dict[str, Any], group: Any, sandbox: RaySandbox) -> None:
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    # Consecutive ranks share a node, which keeps each stage's all-reduce on one whenever it fits.
    nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
    here = ray.get_runtime_context().get_node_id()
    bundles = sorted(nodes, key=lambda bundle: (nodes[bundle] != here, nodes[bundle]))

    actor_class = ray.remote(num_cpus=1, num_gpus=_bundle(spec).get("GPU", 0))(RankActor)
    home = None if spec["address"] else sandbox.user_home
    actors = []  # Ray ends an actor once nothing refers to it
    runs = []
    for index, bundle in enumerate(bundles):
        actor = actor_class.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle)).remote()
        actors.append(actor)
        runs.append(actor.run.remote(tuple(spec["leader"]), spec["key"], index, spec["device"], home))
    ray.get(runs)


if __name__ == "__main__":
    main()
