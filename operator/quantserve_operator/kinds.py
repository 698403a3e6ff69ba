"""The kinds of object that the operator touches, besides models and pods."""

from quantserve.kube import Kind

BUDGETS = Kind("policy/v1", "poddisruptionbudgets")
CLAIMS = Kind("v1", "persistentvolumeclaims")
CONFIG_MAPS = Kind("v1", "configmaps")
EVENTS = Kind("v1", "events")
JOBS = Kind("batch/v1", "jobs")
LEASES = Kind("coordination.k8s.io/v1", "leases")
NETWORK_POLICIES = Kind("networking.k8s.io/v1", "networkpolicies")
NODES = Kind("v1", "nodes")
SECRETS = Kind("v1", "secrets")
SERVICES = Kind("v1", "services")

SUPPORT = {"PodDisruptionBudget": BUDGETS, "Service": SERVICES, "NetworkPolicy": NETWORK_POLICIES}
