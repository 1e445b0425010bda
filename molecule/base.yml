# Shared by all scenarios. Each one declares its lab hosts in hosts.py.
ansible:
  executor:
    args:
      ansible_playbook: ["--inventory=localhost,", "--connection=local"]
  playbooks:
    create: ../playbooks/create.yml
    converge: ../playbooks/converge.yml
    side_effect: ../playbooks/reboot.yml
    destroy: ../playbooks/destroy.yml
prerun: false
verifier:
  name: testinfra
  options:
    q: true
scenario:
  test_sequence: [create, converge, idempotence, side_effect, verify, destroy]
