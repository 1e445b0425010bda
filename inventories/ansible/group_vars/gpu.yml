nvidia_driver_version: 580.178.04  # a version needs no quotes
ollama_context_length: 8192
ollama_guard: heal
ollama_models:
  - name: qwen3:8b
    preload: yes
  - nomic-embed-text
