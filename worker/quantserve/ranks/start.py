"""Choose where a plan's ranks run, and start them."""

from __future__ import annotations

import importlib.util
import logging
import socket

from quantserve.engine.ranks import Ranks
from quantserve.errors import OptionError
from quantserve.options import EngineOptions
from quantserve.plan import Plan
from quantserve.ranks.launcher import Launcher, ProcessLauncher, RayLauncher, count_cluster_gpus
from quantserve.ranks.pods import PodMembers
from quantserve.ranks.remote import RemoteRanks

log = logging.getLogger(__name__)


def choose_device(options: EngineOptions) -> str:
    """Raises, before anything is downloaded, if there is a GPU or one was asked for, and it cannot be used."""
    if options.device == "cpu":
        return "cpu"
    if options.ray_address:
        return _choose_cluster_device(options, options.ray_address)
    import torch

    from quantserve.runner import device, driver

    if options.device == "auto" and not driver.has_gpu() and not driver.seems_to_have_gpu():
        return "cpu"
    driver.require_gpu()
    device.check_can_join(torch.device("cuda"), options.tensor_parallel_size * options.pipeline_parallel_size)
    return "cuda"


def _choose_cluster_device(options: EngineOptions, address: str) -> str:
    """This machine says nothing of the cluster: a head node seldom has a GPU."""
    if options.device != "auto":
        return options.device
    _require_ray(options)
    if count_cluster_gpus(address, _address_towards(address)):
        return "cuda"
    log.warning("The Ray cluster has no GPU, so the ranks use CPUs. If it adds GPUs on demand, give --device cuda.")
    return "cpu"


def start_ranks(plan: Plan, members: PodMembers | None) -> Ranks:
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


def _launcher(options: EngineOptions, members: PodMembers | None) -> Launcher:
    backend = options.distributed_executor_backend
    if not (members or options.ray_address) and (backend == "mp" or (backend == "auto" and not _has_ray())):
        return ProcessLauncher()
    _require_ray(options)
    if members:
        return RayLauncher(options.ray_address, members.group.size, members.announce)
    return RayLauncher(options.ray_address, 1, lambda _: None)


def _has_ray() -> bool:
    return importlib.util.find_spec("ray") is not None


def _require_ray(options: EngineOptions) -> None:
    if options.distributed_executor_backend == "mp" or not _has_ray():
        raise OptionError("These ranks need Ray. Install it, and leave --distributed-executor-backend at auto.")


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
