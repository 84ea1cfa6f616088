"""Presents a GGUF file, llama.cpp's format, as the Transformers checkpoint that it was made from.

`locate` finds the file and `reader` maps it. `directory` writes its config and tokenizer where vLLM
can read them, and `tensors` gives its weights the names and the order that vLLM's models expect.
"""
