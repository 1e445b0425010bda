scenario:
  name: docker
