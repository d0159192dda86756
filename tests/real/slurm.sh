#!/usr/bin/env bash
# A one-node Slurm cluster on loopback, from Debian's slurmctld, slurmd, slurm-client and munge.
#   slurm.sh up | down | stop-controller | start-controller
# Run it as root. Ports: BATON_REAL_SLURM_PORT (18400) is the controller's, +1 the node's.
NAME=slurm
# shellcheck source=lib.sh
. "$(dirname "${BASH_SOURCE[0]}")/lib.sh"

PORT=${BATON_REAL_SLURM_PORT:-18400}
export SLURM_CONF=$RUN/slurm.conf

configure() {
  # There is no accounting database: `sacct --completion` reads the completion log instead.
  cat >"$SLURM_CONF" <<CONF
ClusterName=baton-test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=$PORT
SlurmdPort=$((PORT + 1))
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket=$RUN/munge.socket
StateSaveLocation=$RUN/state
SlurmdSpoolDir=$RUN/spool
SlurmctldPidFile=$RUN/slurmctld.own-pid
SlurmdPidFile=$RUN/slurmd.own-pid
JobCompType=jobcomp/filetxt
JobCompLoc=$RUN/completed
MailProg=/bin/true
MessageTimeout=5
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=localhost NodeAddr=127.0.0.1 CPUs=8
PartitionName=main Nodes=localhost Default=YES
CONF
  mkdir "$RUN/state" "$RUN/spool"
  mungekey --create --keyfile "$RUN/munge.key"
}

start_controller() {
  start slurmctld slurmctld -D
  await slurmctld 60 sinfo
}

stop_controller() {
  local pid
  for pid in $(survivors slurmctld); do kill "$pid" 2>/dev/null || true; done
  while alive slurmctld; do sleep 0.2; done
}

node_is_idle() { [[ $(sinfo --noheader --format %t) == idle ]]; }
queue_is_empty() { [[ -z $(squeue --noheader) ]]; }

# Jobs run in sessions of their own, so they would outlive slurmd.
cancel_jobs() {
  alive slurmd || return 0
  alive slurmctld || start_controller
  scancel --partition main
  await slurmctld 60 queue_is_empty
}

up() {
  need munged mungekey slurmctld slurmd sinfo
  # Slurm's daemons bind to the address of the host's name.
  [[ $(getent ahostsv4 "$(hostname)") == 127.0.0.1\ * ]] || die "$(hostname) must resolve to 127.0.0.1"
  free_ports "$PORT" $((PORT + 1))
  configure
  # --force, since munged otherwise insists on a socket that every user can reach.
  start munged munged --foreground --force --key-file "$RUN/munge.key" --socket "$RUN/munge.socket" \
    --pid-file "$RUN/munged.own-pid" --seed-file "$RUN/munge.seed"
  await munged 30 munge --no-input --socket "$RUN/munge.socket"
  start_controller
  start slurmd slurmd -D -N localhost
  await slurmd 60 node_is_idle
  publish BATON_TEST_SLURM_CONF "$SLURM_CONF"
}

case ${1-} in
  stop-controller) stop_controller ;;
  start-controller) start_controller ;;
  down) (cancel_jobs) || true; main down ;;
  *) main "$@" ;;
esac
