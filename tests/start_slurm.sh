#!/usr/bin/env bash
# Start a one-node SLURM on loopback, for the opt-in test. Run it as root on a machine of your own, after
# `apt-get install slurm-wlm munge`. It prints the variables to set; `scontrol shutdown` stops it.
set -euo pipefail
state=$(mktemp -d)
node=$(hostname -s)
cat > "$state/slurm.conf" <<CONF
ClusterName=test
SlurmctldHost=$node(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
StateSaveLocation=$state
SlurmdSpoolDir=$state/spool
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/slurmd.pid
SlurmctldLogFile=$state/slurmctld.log
SlurmdLogFile=$state/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
NodeName=$node NodeAddr=127.0.0.1 CPUs=$(nproc) RealMemory=8192
PartitionName=test Nodes=$node Default=YES State=UP
CONF
export SLURM_CONF=$state/slurm.conf
pgrep -x munged > /dev/null || { install -d -o munge /run/munge && runuser -u munge munged; }
slurmctld
slurmd -N "$node"
echo "export SLURM_CONF=$SLURM_CONF BIOATTN_TEST_SLURM=1"
