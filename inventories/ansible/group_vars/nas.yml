# A child group beats its parent.
nvidia_driver_version: ~
ollama_listen: 0.0.0.0:11434
