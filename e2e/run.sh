#!/usr/bin/env bash
# Runs the end-to-end tests. Arguments go to pytest.
#
#   e2e/run.sh                   on a disposable two-node cluster (cluster.sh); needs root on Debian
#   E2E_KEEP=1 e2e/run.sh ...    leave that cluster and the release up for the next run
#   e2e/run.sh down              take a kept cluster down
#   E2E_KUBECONFIG=FILE E2E_REGISTRY=REGISTRY [E2E_TAG=TAG] e2e/run.sh
#                                on your own cluster, with the images of `make images push`;
#                                the tests that disturb nodes or need local files are left out
set -euo pipefail

cd "$(dirname "$0")/.."
VENV=$PWD/.venv TOOLS=$PWD/.cache/kubernetes
export E2E_WORK=$PWD/.cache/e2e PATH=$PATH:/usr/sbin:/sbin:$TOOLS/bin

die() { echo "e2e/run.sh: $*" >&2; exit 1; }
have() { for tool; do command -v "$tool" >/dev/null || return 1; done; }

from_debian() {
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "$@"
}

from_conda_forge() {
  have micromamba || die "needs micromamba on PATH, to install $* from conda-forge"
  local verb=create
  [[ ! -d $TOOLS/conda-meta ]] || verb=install
  micromamba "$verb" -q -y -p "$TOOLS" --override-channels -c conda-forge "$@"
}

pytest=("$VENV/bin/python" -m pytest e2e --timeout 900 --durations 10 -v)
# A path among the arguments stands in for the whole folder.
[[ ${1:-} != e2e/* ]] || unset 'pytest[3]'

if [[ -n ${E2E_KUBECONFIG:-} ]]; then
  [[ -n ${E2E_REGISTRY:-} ]] || die "set E2E_REGISTRY to where \`make images push\` put the images"
  have kubectl helm grpcurl || from_conda_forge kubernetes-client kubernetes-helm grpcurl
  KUBECONFIG=$E2E_KUBECONFIG exec "${pytest[@]}" "$@"
fi

((EUID == 0)) || die "the disposable cluster needs root; or set E2E_KUBECONFIG to use your own"
have containerd ctr iptables nft ip busybox openssl nsenter sysctl jq curl prometheus ||
  from_debian containerd iptables nftables iproute2 busybox-static openssl util-linux procps jq curl prometheus
have kube-apiserver kubelet kubectl helm etcd coredns runc cnitool grpcurl ||
  from_conda_forge kubernetes-{server,node,client}=1.34 kubernetes-helm etcd coredns runc cni-plugins grpcurl

CLUSTER_BIN=$(dirname "$(command -v kube-apiserver)")
export CLUSTER_BIN CLUSTER_STATE=$E2E_WORK/cluster CLUSTER_NODES=2 CLUSTER_GPUS=1 CLUSTER_PATH=/launcher
[[ ${1:-} != down ]] || exec e2e/cluster.sh down

# The cluster pulls no image: its containers see this machine's Python, the checkout and the test checkpoints.
# Not at their own paths: a pod's /tmp would hide a checkout that lies there.
"$VENV/bin/python" -m e2e.support.checkpoints
"$VENV/bin/python" -m compileall -q kernels operator proto worker
mkdir -p "$E2E_WORK/launcher"
cat >"$E2E_WORK/launcher/quantserve" <<'END'
#!/bin/sh
PYTHONPATH=/src/kernels:/src/operator:/src/proto:/src/worker exec /venv/bin/python -m quantserve "$@"
END
chmod -R 755 "$E2E_WORK/launcher"
python_home=$("$VENV/bin/python" -c 'import sys; print(sys.base_prefix)')
CLUSTER_MOUNTS=$(
  printf '%s\n' /usr/lib:/lib /usr/bin/bash:/bin/bash "$E2E_WORK/checkpoints:/checkpoints"
  [[ ! -d /usr/lib64 ]] || echo /usr/lib64:/lib64
  printf '%s\n' "$python_home:$python_home" "$(realpath "$VENV"):/venv" "$E2E_WORK/launcher:/launcher"
  for folder in kernels operator proto worker; do echo "$PWD/$folder:/src/$folder"; done
)
export CLUSTER_MOUNTS

[[ -n ${E2E_KEEP:-} ]] || trap 'e2e/cluster.sh down' EXIT
e2e/cluster.sh up
e2e/cluster.sh run "${pytest[@]}" "$@"
