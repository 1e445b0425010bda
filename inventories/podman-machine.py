"""Ollama in Podman on Windows: pyinfra inventories/podman-machine.py deploy_ollama.py"""

hosts = [
    (
        "@podman-machine",  # or "@podman-machine/NAME"; Podman supplies the port, the user and the key
        {
            "ollama_listen": "127.0.0.1:11434",  # also on Windows; take another port beside Ollama for Windows
            "ollama_models": ["gemma3:4b"],
        },
    ),
]
