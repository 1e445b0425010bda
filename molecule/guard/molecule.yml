scenario:
  name: guard
