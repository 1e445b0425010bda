"""Ollama in QNAP's Container Station: pyinfra inventories/qnap.py deploy_ollama.py"""

hosts = [
    (
        "nas.lan",
        {
            "ssh_user": "me",  # admin, or a member of administrators, whose password sudo asks for
            "ollama_listen": "0.0.0.0:11434",  # must be chosen: this opens the API, which has no password
            "ollama_data_dir": "/share/Container/ollama/models",  # the default; must be on a volume
            "ollama_models": [{"name": "gemma3:4b", "preload": True}],
        },
    ),
]
