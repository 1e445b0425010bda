scenario:
  name: podman-machine
