"""Ollama in Docker: pyinfra inventories/docker.py deploy_ollama.py"""

hosts = [
    (
        "homelab.lan",
        {
            "ssh_user": "me",
            "ollama_target": "docker",  # installs Docker and Compose if they are absent
            "nvidia_toolkit_version": "1.20.0",
            "ollama_listen": "0.0.0.0:11434",  # no password, and Docker's ports bypass ufw
            "ollama_models": ["gemma3:4b"],
            "allow_engine_restart": False,  # stop before any change that would disturb other containers
        },
    ),
]
