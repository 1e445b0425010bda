scenario:
  name: truenas
