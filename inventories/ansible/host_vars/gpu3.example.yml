ollama_target: docker
ollama_guard: off
