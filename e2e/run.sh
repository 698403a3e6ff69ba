#!/usr/bin/env bash
# Runs the end-to-end tests. Arguments go to pytest.
#
#   e2e/run.sh                   on a disposable two-node cluster (cluster.sh); needs root on Debian
#   E2E_KEEP=1 e2e/run.sh ...    leave that cluster and the release up for the next run
#   e2e/run.sh down              take a kept cluster down
#   e2e/run.sh upgrade COMMIT    test an upgrade from that release; needs git's history
#   e2e/run.sh demo              `make demo`, on a cluster of its own, which stays up. Then:
#     demo run CMD... | demo forward PORT HOST:PORT | demo down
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

# write_launcher FOLDER ROOT: `quantserve`, for containers that see the code under ROOT.
write_launcher() {
  mkdir -p "$1"
  cat >"$1/quantserve" <<END
#!/bin/sh
PYTHONPATH=$2/kernels:$2/operator:$2/proto:$2/worker:$2/site exec /venv/bin/python -m quantserve "\$@"
END
  chmod -R 755 "$1"
}

# An earlier release's tree, with the packages that only it depends on.
unpack_release() {
  local tree=$E2E_WORK/previous dropped
  git cat-file -e "$1^{commit}" || die "this clone lacks the commit $1; try git fetch --unshallow"
  rm -rf "$tree"; mkdir -p "$tree"
  git archive "$1" | tar -x -C "$tree"
  dropped=$(awk -F== 'NR == FNR { pinned[$1]; next } !($1 in pinned)' constraints.txt "$tree/constraints.txt")
  [[ -z $dropped ]] || "$VENV/bin/python" -m pip install --quiet --no-deps --target "$tree/site" $dropped
  "$VENV/bin/python" -m compileall -q "$tree"/{kernels,operator,proto,worker}
  write_launcher "$tree/launcher" /previous
  chmod -R a+rX "$tree"
}

mode=${1:-}
pytest=("$VENV/bin/python" -m pytest e2e --timeout 900 --durations 10 -v)
# A path among the arguments stands in for the whole folder.
[[ ${1:-} != e2e/* ]] || unset 'pytest[3]'

if [[ -n ${E2E_KUBECONFIG:-} && $mode != demo && $mode != upgrade ]]; then
  [[ -n ${E2E_REGISTRY:-} ]] || die "set E2E_REGISTRY to where \`make images push\` put the images"
  have kubectl helm grpcurl || from_conda_forge kubernetes-client kubernetes-helm grpcurl
  KUBECONFIG=$E2E_KUBECONFIG exec "${pytest[@]}" "$@"
fi

unset E2E_KUBECONFIG
((EUID == 0)) || die "the disposable cluster needs root; or set E2E_KUBECONFIG to use your own"
have containerd ctr iptables nft ip busybox openssl nsenter sysctl jq curl prometheus ||
  from_debian containerd iptables nftables iproute2 busybox-static openssl util-linux procps jq curl prometheus
have kube-apiserver kubelet kubectl helm etcd coredns runc cnitool grpcurl minio ||
  from_conda_forge kubernetes-{server,node,client}=1.34 kubernetes-helm etcd coredns runc cni-plugins grpcurl minio-server

CLUSTER_BIN=$(dirname "$(command -v kube-apiserver)")
export CLUSTER_BIN CLUSTER_STATE=$E2E_WORK/cluster CLUSTER_NODES=2 CLUSTER_GPUS=1 CLUSTER_PATH=/launcher
case $mode in
  down) exec e2e/cluster.sh down ;;
  upgrade) unpack_release "${2:?name a commit}" ;;
  demo)
    E2E_WORK=$PWD/.cache/demo
    CLUSTER_STATE=$E2E_WORK/cluster CLUSTER_NODES=1 CLUSTER_GPUS=0
    case ${2:-} in
      '') e2e/cluster.sh down ;;
      run | down) exec e2e/cluster.sh "${@:2}" ;;
      forward)
        have socat || from_debian socat
        target=${4:?give PORT HOST:PORT}
        exec socat "TCP-LISTEN:$3,bind=127.0.0.1,fork,reuseaddr" "EXEC:e2e/cluster.sh run socat STDIO TCP\\:${target/:/\\:}" ;;
      *) die "usage: e2e/run.sh demo [run CMD... | forward PORT HOST:PORT | down]" ;;
    esac ;;
esac

# The cluster pulls no image: its containers see this machine's Python, the checkout and the test checkpoints.
# Not at their own paths: a pod's /tmp would hide a checkout that lies there.
"$VENV/bin/python" -m e2e.support.checkpoints "$mode"
"$VENV/bin/python" -m compileall -q kernels operator proto worker
write_launcher "$E2E_WORK/launcher" /src
python_home=$("$VENV/bin/python" -c 'import sys; print(sys.base_prefix)')
CLUSTER_MOUNTS=$(
  printf '%s\n' /usr/lib:/lib /usr/bin/bash:/bin/bash "$E2E_WORK/checkpoints:/checkpoints"
  [[ ! -d /usr/lib64 ]] || echo /usr/lib64:/lib64
  printf '%s\n' "$python_home:$python_home" "$(realpath "$VENV"):/venv" "$E2E_WORK/launcher:/launcher"
  for folder in kernels operator proto worker; do echo "$PWD/$folder:/src/$folder"; done
  [[ $mode != upgrade ]] || echo "$E2E_WORK/previous:/previous"
)
export CLUSTER_MOUNTS

[[ -n ${E2E_KEEP:-} ]] || trap 'e2e/cluster.sh down' EXIT
[[ $mode != upgrade ]] || e2e/cluster.sh down   # a kept cluster has this release already
e2e/cluster.sh up
case $mode in
  demo)
    e2e/cluster.sh run "$VENV/bin/python" -m e2e.demo
    trap - EXIT ;;
  upgrade)
    e2e/cluster.sh image localhost/busybox:previous /previous/launcher
    e2e/cluster.sh run "$VENV/bin/python" -m pytest e2e/upgrade.py --timeout 900 -v ;;
  *) e2e/cluster.sh run "${pytest[@]}" "$@" ;;
esac
