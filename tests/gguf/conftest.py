import pytest

from tests.support import gguf_files


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """The keys and the tensors of a tiny Llama's file, and that file in Q4_K_M."""
    directory = tmp_path_factory.mktemp("llama")
    keys, tensors = gguf_files.contents(gguf_files.tiny_family("llama", directory))
    path = gguf_files.write(directory / "model.gguf", keys, tensors)
    return keys, tensors, gguf_files.quantized(path, "Q4_K_M")
