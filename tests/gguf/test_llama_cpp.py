"""llama.cpp computes Transformers' logits from a test file, and we read the same model from it."""

import pytest
import torch
import transformers

from tests.support import drafts, gguf_files
from vllm_arc.gguf import architectures, dialects, tensors

TEXT = "The 12 quick brown foxes' den, über the 3.5 lazy dogs: a tale in more than forty tokens."


@pytest.fixture(scope="module", params=gguf_files.FAMILIES)
def written(request, tmp_path_factory):
    """A model, its MTP head if it has one, and their file in float32."""
    directory = tmp_path_factory.mktemp("family")
    model = gguf_files.tiny_family(request.param, directory)
    head = drafts.Head(model) if request.param.startswith("qwen3.5") else None
    return (
        model,
        head,
        gguf_files.write(directory / "model.gguf", *gguf_files.contents(model, head)),
    )


def as_in_transformers(found, model):
    """Joins the experts' projections, and undoes the names that only vLLM's models have."""
    kind, state = model.config.model_type, {}
    for name, tensor in found.items():
        if not (match := tensors.EXPERTS.fullmatch(name)):
            name = name.replace("block_sparse_moe", "mlp").replace(".embedding.", ".embed_tokens.")
            state[name] = tensor
        elif match["projection"] != "1":
            own = "down_proj"
            if match["projection"] == "0":
                pair = [tensor, found[name.replace("experts.0", "experts.1")]]
                is_oss, own = kind == "gpt_oss", "gate_up_proj"
                tensor = torch.stack(pair, 2).flatten(1, 2) if is_oss else torch.cat(pair, 1)
            if kind == "gpt_oss" and match["leaf"] == "weight":
                tensor = tensor.mT
            layer = match["layer"] + ".mlp" * (kind != "gemma4_text")
            state[f"{layer}.experts.{own}{'_bias' * (match['leaf'] == 'bias')}"] = tensor
    return state


def test_we_read_back_the_model(written):
    model, head, path = written
    file, found = dialects.read(path), {}
    for block in (*tensors.by_block(file), *tensors.by_block(file, draft=True)):
        found |= {name: tensor.floats() for name, tensor in block.items()}
    state = as_in_transformers(found, model)
    expected = gguf_files.state_of(model, head)
    torch.testing.assert_close(state, expected, rtol=0, atol=1e-6)
    config = transformers.AutoConfig.for_model(**architectures.config_of(file))
    again = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    again.load_state_dict(model.state_dict())
    with torch.no_grad():
        tokens = torch.arange(3, 70)[None]
        torch.testing.assert_close(again.eval()(tokens).logits, model(tokens).logits)


def test_llama_cpp_computes_what_transformers_does(written):
    model, _, path = written
    tokens, logits = gguf_files.llama_cpp_logits(path, TEXT)
    assert len(tokens) > 40  # beyond the sliding windows and YaRN's trained length
    with torch.no_grad():
        expected = model(torch.tensor([tokens])).logits[0]
    # llama.cpp takes GELU from a table in fp16.
    error = 0.02 if model.config.model_type.startswith("gemma") else 2e-3
    torch.testing.assert_close(logits, expected, rtol=0, atol=error)
