#!/bin/bash
# Build the image with Buildah, which needs no daemon, and run the demo in it as its own user.
# Needs root. BASE can name a local image to stand in for the Dockerfile's own base.
set -euo pipefail
cd "$(dirname "$0")/../.."
export BUILDAH_ISOLATION=chroot STORAGE_DRIVER=vfs
buildah build ${BASE:+--from "$BASE"} --ignorefile deploy/Dockerfile.dockerignore -f deploy/Dockerfile -t daskgraphtex .
container=$(buildah from --pull-never daskgraphtex)
trap 'buildah rm "$container"' EXIT
buildah run "$container" sh -ec 'id; daskgraphtex demo; dask worker --help >/dev/null'
