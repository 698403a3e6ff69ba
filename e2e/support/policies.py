"""The cluster's network plugin ignores NetworkPolicies. So each connection between pods is judged here instead."""

import contextlib
import ipaddress
import os
import re
import threading
from pathlib import Path

from e2e.support.cluster import Api
from quantserve.kube import API_FAILURES, PODS, Kind

POLICIES = Kind("networking.k8s.io/v1", "networkpolicies")
NAMESPACES = Kind("v1", "namespaces")
# A line of conntrack: the source, and then the reply's source, which is the true destination behind a Service.
_ANSWERED = re.compile(r" tcp .*? src=(\S+) dst=\S+ sport=(\d+) dport=\d+ .*?src=(\S+) dst=\S+ sport=(\d+) .*ASSURED")


def role_of(pod):
    labels = pod["metadata"].get("labels", {})
    return labels.get("quantserve.dev/role") or labels.get("app.kubernetes.io/component")


def selects(selector, item):
    assert selector.keys() <= {"matchLabels"}, "matchExpressions are not evaluated"
    return selector.get("matchLabels", {}).items() <= item["metadata"].get("labels", {}).items()


class Traffic:
    """As a context, it reads the nodes' connection tables every few seconds."""

    def __init__(self):
        self.allowed, self.denied = set(), set()  # of (the source's role, the destination's role, the port)
        self._pods, self._policies, self._namespaces = {}, {}, {}  # with those that are gone, as their connections stay
        self._judged = set()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._follow)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        was_alive = self._thread.is_alive()
        self._stop.set()
        self._thread.join()
        assert was_alive, "the connections were not all judged"

    def allows(self, source, destination, port):
        """By Kubernetes' rules for ingress."""
        namespace = destination["metadata"]["namespace"]
        specs = [
            each["spec"] for (its_namespace, _), each in self._policies.copy().items() if its_namespace == namespace
        ]
        assert all(spec["policyTypes"] == ["Ingress"] for spec in specs), "egress is not evaluated"
        isolating = [spec for spec in specs if selects(spec["podSelector"], destination)]
        rules = [rule for spec in isolating for rule in spec.get("ingress", ())]
        return not isolating or any(self._rule_allows(rule, namespace, source, port) for rule in rules)

    def _rule_allows(self, rule, namespace, source, port):
        ports, peers = rule.get("ports"), rule.get("from")
        if ports and not any(each["port"] <= port <= each.get("endPort", each["port"]) for each in ports):
            return False
        return not peers or any(self._is_peer(peer, namespace, source) for peer in peers)

    def _is_peer(self, peer, namespace, pod):
        if "ipBlock" in peer:
            return ipaddress.ip_address(pod["status"]["podIP"]) in ipaddress.ip_network(peer["ipBlock"]["cidr"])
        if "namespaceSelector" in peer:
            is_within = selects(peer["namespaceSelector"], self._namespaces[pod["metadata"]["namespace"]])
        else:
            is_within = pod["metadata"]["namespace"] == namespace
        return is_within and selects(peer.get("podSelector", {}), pod)

    def _follow(self):
        with contextlib.closing(Api()) as api:
            while not self._stop.wait(3):
                connections = set(_connections()) - self._judged
                with contextlib.suppress(*API_FAILURES):  # a test restarts the API server
                    self._refresh(api)
                    self._judge(connections)

    def _refresh(self, api):
        for pod in api.select(PODS, namespace=None):
            has_ended = pod["status"]["phase"] in ("Succeeded", "Failed")  # its address may be another's by now
            if (ip := pod["status"].get("podIP")) and not has_ended:
                self._pods[ip] = pod
        for policy in api.select(POLICIES, namespace=None):
            self._policies[policy["metadata"]["namespace"], policy["metadata"]["name"]] = policy
        self._namespaces |= {each["metadata"]["name"]: each for each in api.select(NAMESPACES, namespace=None)}

    def _judge(self, connections):
        """Those from the nodes themselves, which are the kubelets' and the tests', are left out."""
        for connection in connections:
            source_ip, _, destination_ip, port = connection
            if source_ip in self._pods and destination_ip in self._pods:
                source, destination = self._pods[source_ip], self._pods[destination_ip]
                verdicts = self.allowed if self.allows(source, destination, int(port)) else self.denied
                verdicts.add((role_of(source), role_of(destination), int(port)))
                self._judged.add(connection)


def _connections():
    for file in Path(os.environ["CLUSTER_STATE"]).glob("data/node*/pid"):
        yield from _ANSWERED.findall(Path(f"/proc/{file.read_text().split()[0]}/net/nf_conntrack").read_text())
