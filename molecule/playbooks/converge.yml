- hosts: localhost
  gather_facts: false
  vars:
    ansible_python_interpreter: "{{ ansible_playbook_python }}"
  tasks:
    - name: pyinfra inventory.py deploy_ollama.py
      ansible.builtin.command:
        argv: ["{{ ansible_playbook_python }}", -m, tests.lab.scenario, converge]
        chdir: "{{ lookup('env', 'MOLECULE_PROJECT_DIRECTORY') }}"
      register: run
      changed_when: run.rc == 0 and (run.stdout | from_json).results.totals.success > 0
    - name: Show the report
      ansible.builtin.debug:
        msg: "{{ run.stderr.rpartition('Disconnecting from hosts...')[2].strip().splitlines() }}"
