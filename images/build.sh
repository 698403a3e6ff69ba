#!/usr/bin/env bash
# build.sh build|push: build the images, push them if asked, and print the Helm command that uses them.
#
#   REGISTRY         where they go, such as registry.example.com/team (needed to push)
#   TAG              default: the package's version and the commit; the bare version is then moved to this build too
#   TARGETS          default: "control cpu cuda"
#   BASE_IMAGE       default: the Dockerfile's
#   TORCH_CPU_INDEX  a package index with torch's CPU build, for a much smaller cpu image
#   TORCH_CUDA_INDEX a package index with a CUDA 12 build of torch, for NVIDIA drivers older than 580
#   BUILDER          docker, podman or buildah; default: the first that works
#   BUILD_FLAGS      more flags for the builder, such as "--platform linux/amd64"
set -euo pipefail
cd "$(dirname "$0")/.."

fail() {
    echo "error: $*" >&2
    exit 1
}

find_builder() {
    for builder in docker podman buildah; do
        # A docker client with no engine behind it is no use.
        if "$builder" info >/dev/null 2>&1; then
            echo "$builder"
            return
        fi
    done
    fail "no image builder works here. Install podman or buildah, or start Docker."
}

action=${1:-}
[[ $action == build || $action == push ]] || fail "usage: $0 build|push"
[[ $action == build || -n ${REGISTRY:-} ]] || fail "say where to push: make push REGISTRY=registry.example.com/team"

registry=${REGISTRY:-localhost}
registry=${registry%/}
version=$(sed -n 's/^version = "\(.*\)"$/\1/p' pyproject.toml)
# A new tag for new code: under an old one an upgrade changes nothing, and a revision's pods could differ.
commit=$(git describe --always --exclude '*' --dirty="-$(date +%s)" 2>/dev/null || date +%s)
tag=${TAG:-$version-$commit}
tags=("$tag")
[[ -n ${TAG:-} ]] || tags+=("$version") # the chart's default
read -ra targets <<<"${TARGETS:-control cpu cuda}"
for target in "${targets[@]}"; do
    [[ $target =~ ^(control|cpu|cuda)$ ]] || fail "TARGETS may hold control, cpu and cuda, not $target."
done
builder=${BUILDER:-$(find_builder)}

build=("$builder" build)
[[ $builder != *buildah ]] || build+=(--layers)
[[ -z ${BASE_IMAGE:-} ]] || build+=(--build-arg "BASE_IMAGE=$BASE_IMAGE")
[[ -z ${TORCH_CPU_INDEX:-} ]] || build+=(--build-arg "TORCH_CPU_INDEX=$TORCH_CPU_INDEX")
[[ -z ${TORCH_CUDA_INDEX:-} ]] || build+=(--build-arg "TORCH_CUDA_INDEX=$TORCH_CUDA_INDEX")
# shellcheck disable=SC2206  # split on purpose
build+=(${BUILD_FLAGS:-})

for target in "${targets[@]}"; do
    images=("${tags[@]/#/$registry/quantserve-$target:}")
    echo "Building ${images[0]}" >&2
    "${build[@]}" --target "$target" "${images[@]/#/--tag=}" .
    for image in "${images[@]}"; do
        [[ $action == build ]] || "$builder" push "$image"
    done
done

if [[ $action == push ]]; then
    echo "Pushed. Install with:"
else
    echo "Built. Once the nodes can pull the images (make push REGISTRY=...), install with:"
fi
cat <<EOM

  helm upgrade --install quantserve charts/quantserve --namespace quantserve --create-namespace \\
    --reset-then-reuse-values --set image.registry=$registry --set-string image.tag=$tag

EOM
