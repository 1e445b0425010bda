- hosts: localhost
  gather_facts: false
  vars:
    ansible_python_interpreter: "{{ ansible_playbook_python }}"
  tasks:
    - name: Reboot the hosts
      ansible.builtin.command:
        argv: ["{{ ansible_playbook_python }}", -m, tests.lab.scenario, reboot]
        chdir: "{{ lookup('env', 'MOLECULE_PROJECT_DIRECTORY') }}"
