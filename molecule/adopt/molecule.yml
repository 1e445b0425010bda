scenario:
  name: adopt
