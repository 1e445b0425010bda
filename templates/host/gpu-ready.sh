#!/bin/sh
# Managed by ongpu. Waits until CUDA can start, because Ollama looks for GPUs only once.
PATH=$PATH:/usr/sbin:/sbin:/usr/lib/wsl/lib

deadline=$(($(date +%s) + 60))
until said=$(timeout 30 nvidia-smi -L 2>&1); do
    [ "$(date +%s)" -lt "$deadline" ] || { echo "the GPU is not ready: $said" >&2; exit 1; }
    sleep 1
done

# nvidia-smi does not need the UVM nodes, so it does not make them. WSL2 has none.
[ -e /dev/dxg ] || [ -e /dev/nvidia-uvm ] || nvidia-modprobe -u -c 0 ||
    nvidia-ctk system create-device-nodes --control-devices --load-kernel-modules ||
    echo "cannot create /dev/nvidia-uvm; CUDA may still create it" >&2
