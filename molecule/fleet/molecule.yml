scenario:
  name: fleet
  test_sequence: [create, converge, verify, destroy]
