"""pyinfra inventories/ansible/inventory.py deploy_ollama.py --limit nas"""

from ongpu.ansible import load

load("hosts.yml", globals())
