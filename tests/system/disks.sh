#!/bin/bash
# Fill a real disk during a run, and cut its power during others. Each store must end as an undisturbed one does.
# The disk is ext4 in a file, and a copy of that file is what a power cut would leave. Needs root, for mount.
set -euo pipefail
compare="python $(cd "$(dirname "$0")" && pwd)/compare.py"
work=$(mktemp -d)
cd "$work"
trap 'umount -q "$work/disk" || true; rm -rf "$work"' EXIT
spec=micrograph:neurons=199
$compare make images 600
daskgraphtex extract images local.zarr -d $spec
mkdir disk
truncate -s 32M disk.img
mkfs.ext4 -q -m 0 disk.img
mount -o loop,commit=1,noauto_da_alloc disk.img disk

fallocate -l $(($(df -B1 --output=avail disk | tail -1) - 900000)) disk/filler
{ daskgraphtex extract images disk/full.zarr -d $spec 2>&1 || true; } | grep "No space left"
rm disk/filler
daskgraphtex extract images disk/full.zarr -d $spec
$compare same disk/full.zarr local.zarr

# Each cut comes some seconds after a file has appeared.
for cut in records/lock:0.05 records/lock:0.3 micrograph/c.0.0:0.1 micrograph/c.0.0:1.2 micrograph/c.0.0:2; do
    store=disk/cut-${cut#*:}.zarr
    setsid daskgraphtex extract images $store -d $spec --workers 1 &
    until [ -e $store/${cut%:*} ]; do sleep 0.01; done
    sleep ${cut#*:}
    kill -9 -- -$! || true
    cp disk.img cut.img
    wait || true
    until umount -q disk; do sleep 0.1; done
    mv cut.img disk.img
    mount -o loop,commit=1,noauto_da_alloc disk.img disk
    daskgraphtex verify --repair $store | cut -c -100 | tail -3
    daskgraphtex extract images $store -d $spec
    $compare same $store local.zarr
done
