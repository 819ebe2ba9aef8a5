#!/bin/bash
# Run a job with mutual TLS across three network namespaces, cut one worker's host off half way, and compare
# with a local run. Needs root, iproute2, and daskgraphtex[test] on the PATH.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
compare="python $root/tests/system/compare.py"
work=$(mktemp -d)
cd "$work"
hosts=(dgt-a dgt-b dgt-c)
clean_up() {
    for host in "${hosts[@]}"; do
        ip netns pids "$host" | xargs -r kill -9
        ip netns delete "$host"
    done
    rm -rf "$work"
}
trap clean_up EXIT

for host in "${hosts[@]}"; do
    ip netns add "$host"
    ip -n "$host" link set lo up
done
ip -n dgt-a link add net up type bridge
ip -n dgt-a address add 10.77.0.1/24 dev net
for number in 1 2; do
    host=${hosts[number]}
    ip -n dgt-a link add "to-$host" master net up type veth peer name net netns "$host"
    ip -n "$host" address add "10.77.0.$((number + 1))/24" dev net
    ip -n "$host" link set net up
done

spec=micrograph:neurons=299
$compare make images 1800
daskgraphtex extract images local.zarr -d $spec
eval "$("$root/deploy/make-certificates.sh" tls 2>/dev/null)"
# The scheduler's default is to wait five minutes for a silent worker.
export DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL=15s
shared=(--protocol tls --interface net --scheduler-file scheduler.json --no-dashboard --dashboard-address 127.0.0.1:0)
ip netns exec dgt-a dask scheduler "${shared[@]}" 2>scheduler.log &
for host in dgt-b dgt-c; do
    ip netns exec $host dask worker --nthreads 1 "${shared[@]}" 2>$host.log &
done
timeout 60 sh -c 'until [ "$(grep -c "Register worker" scheduler.log)" = 2 ]; do sleep 0.5; done'
ip netns exec dgt-a timeout 400 daskgraphtex extract images cluster.zarr -d $spec --scheduler scheduler.json &
client=$!

until done=$($compare done cluster.zarr) && [ "$done" -ge 700 ]; do kill -0 $client; done
ip -n dgt-a link set to-dgt-c down
echo "Cut dgt-c off with $done of 1800 rows done."
[ "$done" -lt 1700 ]
wait $client
grep -q "failed to heartbeat" scheduler.log
$compare same cluster.zarr local.zarr
