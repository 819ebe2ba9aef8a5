#!/bin/bash
# Extract with images and store on SeaweedFS's S3, resume, race two writers, and compare with a local run.
# Needs conda-forge's seaweedfs, and daskgraphtex[s3,test] on the PATH.
set -euo pipefail
compare="python $(cd "$(dirname "$0")" && pwd)/compare.py"
work=$(mktemp -d)
cd "$work"
trap 'kill -9 $(jobs -p); rm -rf "$work"' EXIT
export AWS_ACCESS_KEY_ID=test AWS_SECRET_ACCESS_KEY=test AWS_ENDPOINT_URL=http://127.0.0.1:8333 AWS_EC2_METADATA_DISABLED=true
mkdir volumes
weed server -ip 127.0.0.1 -ip.bind 127.0.0.1 -dir volumes -master.volumeSizeLimitMB 100 -volume.max 30 -s3 2>weed.log &
timeout 90 sh -c "until curl -s $AWS_ENDPOINT_URL >/dev/null; do sleep 1; done"

$compare make images 600
python -c 'import s3fs; fs = s3fs.S3FileSystem(); fs.mkdir("bucket"); fs.put("images", "bucket/images", recursive=True)'
spec=micrograph:neurons=299
daskgraphtex extract images local.zarr -d $spec
daskgraphtex extract s3://bucket/images s3://bucket/store.zarr -d $spec --workers 1 &
first=$!
until [ "$($compare done s3://bucket/store.zarr)" -gt 0 ]; do kill -0 $first; done
{ daskgraphtex extract s3://bucket/images s3://bucket/store.zarr -d $spec 2>&1 || true; } | grep "is being written by"
kill -9 $first
daskgraphtex extract s3://bucket/images s3://bucket/store.zarr -d $spec
daskgraphtex evaluate s3://bucket/store.zarr
$compare same s3://bucket/store.zarr local.zarr
