#!/bin/sh
# apt-install [--compiler] PACKAGE...: install what is missing, and leave no package lists in the layer.
set -eu

if [ "${1:-}" = --compiler ]; then
    shift
    set -- gcc libc6-dev "$@"
    # The official Python images carry their own headers; a distribution's Python does not.
    headers=$(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))')
    [ -f "$headers/Python.h" ] || set -- python3-dev "$@"
fi

dpkg --status "$@" >/dev/null 2>&1 && exit 0
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@" >/dev/null
apt-get clean
rm -rf /var/lib/apt/lists/*
