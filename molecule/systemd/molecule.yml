scenario:
  name: systemd
