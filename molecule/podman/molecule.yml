scenario:
  name: podman
