"""Choose where a plan's ranks run, and start them."""

from __future__ import annotations

import importlib.util
import socket

from quantserve.engine.ranks import Ranks
from quantserve.errors import OptionError
from quantserve.options import EngineOptions
from quantserve.plan import Plan
from quantserve.ranks.launcher import Launcher, ProcessLauncher, RayLauncher
from quantserve.ranks.pods import Members
from quantserve.ranks.remote import RemoteRanks


def choose_device(options: EngineOptions) -> str:
    if options.device != "auto":
        return options.device
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def start_ranks(plan: Plan, members: Members | None) -> Ranks:
    options = plan.options
    if len(plan.ranks) == 1 and not options.ray_address:
        from quantserve.ranks.local import LocalRanks

        return LocalRanks(plan)
    address = members.group.own_address if members else _address_towards(options.ray_address)
    ranks = RemoteRanks(_launcher(options, members))
    try:
        ranks.start(plan, address, members.check if members else lambda: None)
    except BaseException:
        ranks.close()
        raise
    return ranks


def _launcher(options: EngineOptions, members: Members | None) -> Launcher:
    backend, has_ray = options.distributed_executor_backend, importlib.util.find_spec("ray") is not None
    if not (members or options.ray_address) and (backend == "mp" or (backend == "auto" and not has_ray)):
        return ProcessLauncher()
    if backend == "mp" or not has_ray:
        raise OptionError("These ranks need Ray. Install it, and leave --distributed-executor-backend at auto.")

    def announce(address: str) -> None:
        if members is not None:
            members.ray_address = address

    return RayLauncher(options.ray_address, members.group.size if members else 1, announce)


def _address_towards(ray_address: str | None) -> str:
    """The address at which the ranks can reach this process."""
    if not ray_address:
        return "127.0.0.1"
    host, _, port = ray_address.rpartition(":")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), timeout=10) as connection:
            return connection.getsockname()[0]
    except (OSError, ValueError) as error:
        raise OptionError(
            f"No Ray cluster answers at {ray_address} ({error}). Give --ray-address as HOST:PORT."
        ) from None
