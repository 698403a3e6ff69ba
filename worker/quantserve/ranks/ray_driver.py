"""The helper behind `RayLauncher`: it takes a placement group and keeps an actor running for each rank."""

from __future__ import annotations

import json
import logging
import os
import sys
from typing import Any

from quantserve.ranks.launcher import tell_parent
from quantserve.ranks.ray_sandbox import OBJECT_STORE_BYTES, RaySandbox

_PLACEMENT_SECONDS = 120
_POD_ARRIVAL_SECONDS = 3600  # other pods may still be waiting for a node, or pulling their image


class RankActor:
    def run(self, leader: tuple[str, int], key: str, index: int, device: str, home: str | None) -> None:
        import ray

        if home is not None:
            os.environ["HOME"] = home  # the model and kernel caches live in the real one
        if device == "cuda":
            gpu, visible = str(ray.get_gpu_ids()[0]), os.environ.get("CUDA_VISIBLE_DEVICES")
            device = f"cuda:{visible.split(',').index(gpu) if visible else gpu}"

        from quantserve.ranks.service import serve_rank

        serve_rank(leader, key, index, device)


def main() -> None:
    job = json.loads(sys.stdin.readline() or sys.exit())
    sandbox = RaySandbox(job["leader"][0], own_cluster=not job["address"])
    try:
        _run(job, sandbox)
    except Exception as error:
        tell_parent(error=f"Ray could not run the ranks: {error}")
    sandbox.leave(1)


def _run(job: dict[str, Any], sandbox: RaySandbox) -> None:
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    own_ranks, on_gpu = job["ranks"] // job["nodes"], job["device"] == "cuda"
    if job["address"]:
        ray.init(job["address"], logging_level=logging.ERROR)
    else:
        context = ray.init(
            "local",
            num_cpus=own_ranks,
            num_gpus=None if on_gpu else 0,
            object_store_memory=OBJECT_STORE_BYTES,
            include_dashboard=False,
            logging_level=logging.ERROR,
            _node_ip_address=job["leader"][0],
        )
        if on_gpu and (found := ray.cluster_resources().get("GPU", 0)) < own_ranks:
            raise RuntimeError(f"{own_ranks} GPUs are needed here and {found:g} are visible. Use fewer ranks.")
        tell_parent(address=context.address_info["gcs_address"])

    bundle = {"CPU": 1, "GPU": 1} if on_gpu else {"CPU": 1}
    group = ray.util.placement_group([bundle] * job["ranks"], strategy="PACK")
    patience = _POD_ARRIVAL_SECONDS if job["nodes"] > 1 else _PLACEMENT_SECONDS
    if not group.wait(patience):
        raise RuntimeError(
            f"{job['ranks']} times {bundle} did not come free in {patience} s; the cluster has "
            f"{ray.available_resources()}. Add nodes, or use fewer ranks."
        )
    # Consecutive ranks share a node, which keeps each stage's all-reduce on one whenever it fits.
    nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
    here = ray.get_runtime_context().get_node_id()
    order = sorted(nodes, key=lambda index: (nodes[index] != here, nodes[index]))
    actor = ray.remote(num_cpus=1, num_gpus=int(on_gpu))(RankActor)
    actors = [actor.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, i)).remote() for i in order]
    home = None if job["address"] else sandbox.user_home
    ray.get([a.run.remote(tuple(job["leader"]), job["key"], i, job["device"], home) for i, a in enumerate(actors)])


if __name__ == "__main__":
    main()
