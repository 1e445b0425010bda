scenario:
  name: driver
