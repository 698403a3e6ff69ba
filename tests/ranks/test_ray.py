"""Ray places the ranks, and contacts nothing but them."""

import ipaddress
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.fixtures import TINY

SCRIPT = """
import sys
from safetensors.torch import load_file
from quantserve import Engine

expected = load_file(sys.argv[1] + "/expected.safetensors")
with Engine(sys.argv[1], kernels="reference", dtype="float32", device="cpu", tensor_parallel_size=2) as engine:
    error = engine.score(expected["input_ids"][0]) - expected["logits"][0].log_softmax(-1)
    assert error.abs().max() < 2e-3
"""

# A user's cluster, which pretends to have GPUs and has none of our settings. Its leader has no GPU.
CLUSTER = """
import os, subprocess, sys
from quantserve.options import make_options
from quantserve.ranks.ray_sandbox import ALL_CORES, ALL_GPUS, OBJECT_STORE_BYTES, RaySandbox
from quantserve.ranks.start import choose_device

sandbox = RaySandbox("127.0.0.1")
for name in [*ALL_CORES, *ALL_GPUS, "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES"]:
    os.environ.pop(name, None)
import ray

try:
    sizes = {"num_cpus": 1, "num_gpus": 2, "object_store_memory": OBJECT_STORE_BYTES}
    head = ray.init("local", include_dashboard=False, _node_ip_address="127.0.0.1", **sizes)
    address = head.address_info["gcs_address"]
    print("device:", choose_device(make_options("m", ray_address=address)), flush=True)
    subprocess.run([sys.executable, "-c", sys.argv[1], address])
finally:
    sandbox.leave(0)
"""
RANK = """
import os, sys
from quantserve.ranks import ray_driver

sandbox = ray_driver.RaySandbox("127.0.0.1", own_cluster=False)
import ray

try:
    os.environ["QUANTSERVE_EXCLUDE_KERNELS"] = "dequantize"
    ray_driver._connect({"address": sys.argv[1], "ranks": 2})
    names = "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "QUANTSERVE_EXCLUDE_KERNELS"
    limits = ray.remote(num_gpus=1)(lambda: [os.getenv(name) for name in names])
    print("limits:", ray.get(limits.remote()), flush=True)
finally:
    sandbox.leave(0)
"""
# In a network of its own, so that a failure of a test still reaches nobody.
ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]


@pytest.mark.skipif(not shutil.which("ip"), reason="needs iproute2")
def test_a_users_cluster_is_asked_for_its_gpus_and_shows_a_rank_all_gpus_and_cores():
    command = [*ISOLATED, sys.executable, "-c", CLUSTER, RANK]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as cluster:
        said = cluster.stdout.read()  # it lives while its input is open
    assert "device: cuda\n" in said and "limits: [None, None, 'dequantize']\n" in said


@pytest.mark.skipif(not (shutil.which("strace") and shutil.which("ip")), reason="needs strace and iproute2")
def test_ray_ranks_are_right_and_use_loopback_only(tmp_path):
    trace = tmp_path / "trace"
    traced = ["strace", "-f", "-qq", "--seccomp-bpf", "-e", "trace=connect,bind", "-e", "signal=none", "-o", trace]
    subprocess.run([*ISOLATED, *traced, sys.executable, "-c", SCRIPT, TINY / "gptq-4bit"], check=True)
    found = re.findall(r'(connect|bind)\(.*?htons\((\d+)\).*?(?:inet_addr\(|AF_INET6, )"([^"]+)"', trace.read_text())
    assert len(found) > 10

    def is_local(call, port, text):
        address = ipaddress.ip_address(text.removeprefix("::ffff:"))
        return address.is_loopback or (call == "bind" and port == "0")

    assert {entry for entry in found if not is_local(*entry)} == set()
