"""pyinfra inventory.py deploy_ollama.py"""

from ongpu.deploys.ollama import deploy_ollama

deploy_ollama()
