"""The helper that makes a pod a node of its leader's Ray cluster."""

from __future__ import annotations

from quantserve.ranks.launcher import read_from_parent, tell_parent
from quantserve.ranks.ray_sandbox import OBJECT_STORE_BYTES, RaySandbox


def main() -> None:
    node = read_from_parent()
    sandbox = RaySandbox(node["own_address"])
    from ray.scripts.scripts import start

    flags = {
        "address": node["address"],
        "node-ip-address": node["own_address"],
        "num-cpus": node["ranks"],
        "object-store-memory": OBJECT_STORE_BYTES,
    }
    try:
        start.main([*(f"--{name}={value}" for name, value in flags.items()), "--block"], standalone_mode=False)
    except Exception as error:
        tell_parent(error=f"This pod could not join its leader's Ray cluster: {error}")
    finally:
        sandbox.leave(1)


if __name__ == "__main__":
    main()
