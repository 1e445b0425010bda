"""Ollama in Podman: pyinfra inventories/podman.py deploy_ollama.py"""

hosts = [
    (
        "homelab.lan",
        {
            "ssh_user": "me",
            "ollama_target": "podman",  # installs Podman if it is absent
            "ollama_rootless": True,  # the container and ~/.ollama/models are me's; leave it out for root's
            "ollama_models": ["gemma3:4b"],
        },
    ),
]
