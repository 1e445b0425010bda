scenario:
  name: qnap
