#!/bin/sh
# usage: driver-resume.sh DRIVER_START
# Managed by ongpu. After a suspend, CUDA fails until nvidia_uvm is loaded again, which needs its users to stop.
PATH=$PATH:/usr/sbin:/sbin

managers=''
for manager in --system $(find /var/lib/systemd/linger -type f -printf '--machine=%f@\n' 2> /dev/null); do
    case $manager in --system) scope=--system ;; *) scope=--user ;; esac
    ! systemctl "$scope" "$manager" --quiet is-active ollama.service || managers="$managers $scope,$manager"
done
containers=$(! systemctl --quiet is-active docker.service || docker ps --quiet --filter label=ongpu.config)

ollama() {
    for each in $managers; do systemctl "${each%,*}" "${each#*,}" "$1" ollama.service; done
    for container in $containers; do docker "$1" "$container"; done
}

ollama stop
modprobe -r nvidia_uvm || echo "another program holds nvidia_uvm, so CUDA may stay broken" >&2
sh "$1"
# The CDI spec needs the new numbers of the UVM nodes.
! systemctl --quiet is-enabled ongpu-gpu.service 2> /dev/null || systemctl restart ongpu-gpu.service
ollama start
