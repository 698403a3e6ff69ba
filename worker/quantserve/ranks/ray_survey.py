"""The helper that asks a user's Ray cluster how many GPUs it has."""

from __future__ import annotations

import logging

from quantserve.ranks.launcher import read_from_parent, tell_parent
from quantserve.ranks.ray_sandbox import RaySandbox


def main() -> None:
    cluster = read_from_parent()
    sandbox = RaySandbox(cluster["own_address"], own_cluster=False)
    import ray

    try:
        ray.init(cluster["address"], logging_level=logging.ERROR)
        gpus = ray.cluster_resources().get("GPU", 0)
        ray.shutdown()  # or the cluster would list a job that crashed
        tell_parent(gpus=gpus)
    except Exception as error:
        tell_parent(error=f"The Ray cluster at {cluster['address']} could not be asked for its GPUs: {error}")
    sandbox.leave(0)


if __name__ == "__main__":
    main()
