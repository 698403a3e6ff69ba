"""Form a replica's process groups, and prove that they carry data."""

from __future__ import annotations

import fcntl
import ipaddress
import os
import resource
import socket
import struct
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from quantserve.collectives.group import Group
from quantserve.errors import RankFailure
from quantserve_kernels.out_of_memory import is_out_of_memory

_TIMEOUT = timedelta(minutes=10)  # a lost rank is noticed far sooner, by its heartbeat
_SIOCGIFADDR = 0x8915
_RDMA_DEVICES = Path("/dev/infiniband")


Place = str | tuple[str, int]
"""Where the ranks meet: a file, or a host and port."""


def open_store(address: str, *, one_machine: bool) -> tuple[Place, object]:
    """The meeting place, and what keeps it open."""
    if one_machine and os.path.isdir("/proc/self/fd"):
        # No port and no DNS query; and having no name, it is gone with this process.
        file = tempfile.TemporaryFile()  # noqa: SIM115
        return f"/proc/{os.getpid()}/fd/{file.fileno()}", file
    # Our own socket, because torch's would listen on every interface.
    listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        address, port, is_master=True, timeout=_TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    return (address, port), store


def join(place: Place, own_address: str, rank: int, tensor: int, pipeline: int, device: torch.device) -> Group:
    if interface := interface_of(own_address):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    if device.type == "cuda":  # RDMA locks NCCL's buffers in memory
        _, most = resource.getrlimit(resource.RLIMIT_MEMLOCK)
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (most, most))
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        store=dist.FileStore(place) if isinstance(place, str) else dist.TCPStore(*place, timeout=_TIMEOUT),
        rank=rank,
        world_size=tensor * pipeline,
        timeout=_TIMEOUT,
    )
    if pipeline == 1:
        return Group(tensor=dist.group.WORLD if tensor > 1 else None)  # another group would take as much memory again
    stage = rank // tensor
    # Every rank has to take part in making every group.
    stages = [dist.new_group(range(s * tensor, (s + 1) * tensor), _TIMEOUT) for s in range(pipeline) if tensor > 1]
    return Group(
        tensor=stages[stage] if stages else None,
        previous=rank - tensor if stage > 0 else None,
        following=rank + tensor if stage < pipeline - 1 else None,
    )


def time_all_reduce(device: torch.device) -> float:
    """Gigabytes a second over all ranks, as NCCL's tests count bus bandwidth."""
    size = dist.get_world_size()
    data = torch.ones(2**24 if device.type == "cuda" else 2**18, device=device)
    try:
        dist.all_reduce(data)  # NCCL connects only now
    except dist.DistBackendError as error:
        if is_out_of_memory(error):
            raise
        raise RankFailure(f"The ranks could not connect. {_connection_remedy()} The cause: {error}") from error
    first = data[0].item()
    began = time.perf_counter()
    dist.all_reduce(data)
    last = data[-1].item()
    seconds = time.perf_counter() - began
    if (first, last) != (size, size * size):
        raise RankFailure("A test all-reduce gave a wrong sum. Check the interconnect, or set NCCL_P2P_DISABLE=1.")
    return data.nbytes * 2 * (size - 1) / size / seconds / 1e9


def _connection_remedy() -> str:
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit == resource.RLIM_INFINITY or not _RDMA_DEVICES.exists():
        return "Set NCCL_DEBUG=INFO to see more."
    return (
        f"RDMA locks memory, and RLIMIT_MEMLOCK allows only {limit // 1024} KiB. IPC_LOCK lifts that only for root: "
        "set LimitMEMLOCK=infinity for the node's container runtime, or do without RDMA by NCCL_IB_DISABLE=1."
    )


def interface_of(address: str) -> str | None:
    """The network interface with this address."""
    if ":" in address:
        packed = ipaddress.ip_address(address).packed.hex()
        rows = map(str.split, Path("/proc/net/if_inet6").read_text().splitlines())
        return next((row[-1] for row in rows if row[0] == packed), None)
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            try:
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
            except OSError:
                continue
            if socket.inet_ntoa(reply[20:24]) == address:
                return name
    return None
