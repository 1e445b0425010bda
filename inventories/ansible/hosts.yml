# ongpu rollout inventories/ansible/hosts.yml
all:
  vars:
    ansible_user: deploy
  children:
    gpu:
      hosts:
        gpu[1:3].example:
      children:
        nas:
          hosts:
            qnap:
              ansible_host: nas.example
              ansible_port: 2222
              ansible_user: admin
