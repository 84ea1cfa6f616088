from vllm_arc.worker.ngram_speculator import NgramSpeculator  # noqa: F401
