"""GGUF for llama.cpp, and a Modelfile for Ollama. Start reading at `writing.py`."""
