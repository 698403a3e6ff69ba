"""What one reconcile costs as the cluster grows, against a real API server with no kubelets.

    PATH=$PATH:.cache/kubernetes/bin python -m benchmarks.reconcile

Every model serves from one pod, and all are in one namespace.
"""

import asyncio
import contextlib
import cProfile
import multiprocessing
import os
import pstats
import statistics
import time
from dataclasses import replace

import aiohttp
import psutil

from e2e.support.api_server import api_server
from quantserve.kube import MODELS, PODS, Kube
from quantserve_operator.builders.pods import group_pods
from quantserve_operator.decision.actions import Apply
from quantserve_operator.decision.decide import decide
from quantserve_operator.decision.served_names import Claimant, Name
from quantserve_operator.kinds import CONFIG_MAPS, NODES, SUPPORT
from quantserve_operator.main import Term
from quantserve_operator.metrics import Metrics
from quantserve_operator.model import SERVING, Key, Model
from quantserve_operator.status import Status, Verdict
from tests.support.operator import NOW, observed, revision, settings

SIZES = [(200, 50), (2000, 50), (2000, 5000)]  # models, nodes
SAMPLES = 100
NAMESPACE = "default"
SETTINGS = settings(namespace=NAMESPACE)


class CountingKube(Kube):
    calls = 0

    async def call(self, *arguments, **options):
        self.calls += 1
        return await super().call(*arguments, **options)


async def add_model(kube, index):
    """As the operator leaves one that serves."""
    metadata = {"name": f"model-{index}", "namespace": NAMESPACE}
    body = {"apiVersion": MODELS.api_version, "kind": "QuantModel", "metadata": metadata, "spec": {"model": "hf://a/b"}}
    body = await kube.call("POST", MODELS.path(NAMESPACE), body)
    model = Model.parse(body)
    good = revision(model).model_copy(update={"state": "Good", "verification": Verdict(passed=True, message="")})
    (pod,) = group_pods(model, good, "group", SETTINGS)
    pod["metadata"]["labels"][SERVING] = "true"
    pod["spec"]["nodeName"] = f"node-{index % 50}"
    pod = await kube.call("POST", PODS.path(NAMESPACE), pod)
    pod["status"]["conditions"] = [{"type": "Ready", "status": "True", "lastTransitionTime": NOW.isoformat()}]
    await kube.call("PUT", PODS.path(*Key.of(pod)) + "/status", pod)

    model = replace(model, status=Status(revisions=[good], current_revision=good.name))
    name = Name(name=model.key.name, recorded=model.key, claimants=[Claimant.of(body)])
    status, actions = decide(observed(model, settings=SETTINGS, pods=[pod], names=[name]))
    await kube.call("PUT", MODELS.path(*model.key) + "/status", body | {"status": status.to_json()})
    for action in actions:
        if isinstance(action, Apply):
            await kube.create(SUPPORT[action.body["kind"]], action.body)


async def add_node(kube, index):
    """Of a real one's size, about 8 KB, which is mostly its list of images."""
    images = [{"names": [f"example.com/image-{each}@sha256:{each:064}"], "sizeBytes": 1 << 30} for each in range(50)]
    await kube.call("POST", NODES.path(), {"metadata": {"name": f"node-{index}"}, "status": {"images": images}})


async def grow(before, after):
    async with contextlib.aclosing(Connection()) as connection:
        kube = connection.kube
        for add, old, new in zip((add_model, add_node), before, after, strict=True):
            for start in range(old, new, 25):
                await asyncio.gather(*(add(kube, index) for index in range(start, start + 25)))
        record = Key(NAMESPACE, SETTINGS.names_config_map)
        holders = {f"model-{index}": f"{NAMESPACE}/model-{index}" for index in range(after[0])}
        await kube.create(CONFIG_MAPS, {"metadata": record._asdict()})
        await kube.patch(CONFIG_MAPS, *record, {"data": holders})


class Connection:
    def __init__(self):
        self.kube, self.http = CountingKube(), aiohttp.ClientSession()
        self.term = Term(self.kube, self.http, SETTINGS, Metrics())

    async def aclose(self):
        await self.kube.close()
        await self.http.close()

    async def time_pass(self, key):
        calls, cpu, began = self.kube.calls, time.process_time(), time.perf_counter()
        await self.term.reconciler(key)
        return time.perf_counter() - began, time.process_time() - cpu, self.kube.calls - calls


async def measure(models, nodes):
    async with contextlib.aclosing(Connection()) as connection:
        cluster, began = connection.term.cluster, time.perf_counter()
        watching = asyncio.create_task(cluster.run())
        await cluster.listed()
        start_seconds = time.perf_counter() - began
        keys = [Key(NAMESPACE, f"model-{index}") for index in range(0, models, models // SAMPLES)]
        settled = [await connection.time_pass(key) for key in keys]
        with cProfile.Profile() as profile:  # unlike times, this count is the same on a busy machine
            for key in keys:
                await connection.term.reconciler(key)
        functions = pstats.Stats(profile).total_calls // len(keys)
        edited = []
        for key in keys:
            edit = {"spec": {"rollout": {"progressDeadlineSeconds": models + nodes}}}
            await connection.kube.patch(MODELS, *key, edit)
            while cluster.model(key)["spec"].get("rollout") != edit["spec"]["rollout"]:
                await asyncio.sleep(0.001)
            edited.append(await connection.time_pass(key))
        memory = psutil.Process().memory_info().rss / 2**20
        row = [f"{models:,}", f"{nodes:,}", cell(settled), f"{functions:,}", cell(edited)]
        print("|", " | ".join([*row, f"{start_seconds:.1f} s", f"{memory:.0f} MiB"]), "|")
        watching.cancel()
        await asyncio.wait([watching])


def cell(samples):
    seconds, cpu, calls = map(statistics.median, zip(*samples, strict=True))
    return f"{1000 * seconds:.1f} ms, {1000 * cpu:.1f} ms of CPU, {calls:.0f} requests"


def run(function, *arguments):
    asyncio.run(function(*arguments))


def main():
    print("| Models | Nodes | A settled model | Its function calls | An edited one | Start | Memory |", flush=True)
    with api_server() as kubeconfig:
        os.environ["KUBECONFIG"] = str(kubeconfig)
        for before, size in zip([(0, 0), *SIZES], SIZES, strict=False):
            # A new process each time, so that its memory is that of one operator.
            for task in ((grow, before, size), (measure, *size)):
                process = multiprocessing.get_context("spawn").Process(target=run, args=task)
                process.start()
                process.join()
                assert process.exitcode == 0


if __name__ == "__main__":
    main()
