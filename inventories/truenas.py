"""Ollama as a TrueNAS app: pyinfra inventories/truenas.py deploy_ollama.py"""

hosts = [
    (
        "truenas.lan",
        {
            "ssh_user": "truenas_admin",  # sudo asks for its password
            "ollama_listen": "0.0.0.0:11434",  # must be chosen for a new app; the catalog's app keeps its port
            "ollama_models": ["gemma3:4b"],
            "allow_engine_restart": False,  # switching NVIDIA support on restarts every app
        },
    ),
]
