#!/bin/bash
# Run a job both ways through a real single-node Slurm, then one that outlasts its walltime, and compare with a local run.
# Needs root, Debian's slurm-wlm and munge, and daskgraphtex[slurm,test] on the PATH.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
chmod 755 "$work"
cd "$work"
trap 'scancel --me; sleep 2; kill $(jobs -p); wait; rm -rf "$work"' EXIT

mkdir state spool
mungekey --create --keyfile "$work/munge.key"
munged --foreground --force --socket munge.socket --key-file "$work/munge.key" --pid-file munge.pid --seed-file seed 2>munge.log &
export SLURM_CONF=$work/slurm.conf
cat >slurm.conf <<END
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket=$work/munge.socket
StateSaveLocation=$work/state
SlurmdSpoolDir=$work/spool
SlurmctldPidFile=$work/slurmctld.pid
SlurmdPidFile=$work/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
NodeName=$(hostname -s) NodeAddr=127.0.0.1 CPUs=4 RealMemory=12000
PartitionName=main Nodes=ALL Default=YES State=UP
END
printf 'CgroupPlugin=cgroup/v1\n' >cgroup.conf
sleep 1
slurmctld -D 2>slurmctld.log &
slurmd -D 2>slurmd.log &
timeout 60 sh -c 'until sinfo -h 2>/dev/null | grep -q idle; do sleep 1; done' || { tail ./*.log; exit 1; }

python "$root/tests/system/compare.py" make images 300
daskgraphtex extract images local.zarr
echo 'collection.images = "images"' >allocation.toml
printf 'collection.images = "images"\n[cluster.slurm]\njobs = 2\ncores = 1\nmemory = "2GB"\ninterface = "lo"\n' >client.toml
for way in allocation client; do
    tasks=$([ $way = allocation ] && echo 2 || echo 1)
    DEPLOY=$root/deploy timeout 300 sbatch --wait --ntasks "$tasks" --output $way.log "$root/deploy/$way.sbatch" $way.toml ||
        { tail -n 30 $way.log dask-logs/*.err; exit 1; }
    cat $way.log
    python "$root/tests/system/compare.py" same $way.zarr local.zarr
done

mkdir "my work"
cd "my work"
settings=jobs=2,cores=1,memory=2GB,interface=lo
daskgraphtex extract ../images rejected.zarr --slurm $settings,queue=nope 2>rejected.log || [ $? = 2 ]
grep -i "invalid partition" rejected.log
time PYTHONPATH=$root/tests daskgraphtex extract ../images long.zarr -d micrograph -d faulty.Mean:pause=1.5 \
    --slurm $settings,walltime=1
python "$root/tests/system/compare.py" same long.zarr ../local.zarr
echo "$(ls dask-logs/*.err | wc -l) jobs ran, and $(scontrol show jobs | grep -c TIMEOUT) reached their walltime."
sleep 5
[ -z "$(squeue --noheader)" ]
