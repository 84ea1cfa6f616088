"""Random LoRA adapters for mixtures of experts. A writer returns the model with it merged."""

import copy
import json

import torch
from safetensors.torch import load_file, save_file

PREFIX = "base_model.model."


def by_peft(model, directory, modules=(), parameters=(), **settings):
    """`parameters` are those that stack all experts, such as `experts.down_proj`."""
    import peft

    torch.manual_seed(len(directory.name))
    settings = {"r": 4, "lora_alpha": 4} | settings
    config = peft.LoraConfig(
        target_modules=modules or [],
        target_parameters=list(parameters),
        init_lora_weights=False,
        **settings,
    )
    adapted = peft.get_peft_model(copy.deepcopy(model), config)
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:  # PEFT's own values shrink with the number of experts
            parameter.data.normal_(0, 0.2)
    adapted.save_pretrained(directory)
    return adapted.merge_and_unload().eval()


def for_each_expert(model, directory, skipped=(1,), alpha=3):
    """The layout of PEFT on Transformers 4, where every expert has three linear layers."""
    model, tensors, rank = copy.deepcopy(model), {}, 6
    torch.manual_seed(1)
    for name, layer in model.named_modules():
        for expert in range(len(layer.down_proj)) if name.endswith(".experts") else ():
            gate, up = layer.gate_up_proj.data[expert].chunk(2)
            own = {"gate_proj": gate, "up_proj": up, "down_proj": layer.down_proj.data[expert]}
            for part, weight in own.items() if expert not in skipped else ():
                a, b = torch.randn(rank, weight.shape[1]) / 10, torch.randn(len(weight), rank) / 5
                weight += alpha / rank * b @ a
                stem = f"{PREFIX}{name}.{expert}.{part}"
                tensors |= {f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b}
    directory.mkdir()
    save_file(tensors, directory / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": alpha, "target_modules": list(own)}
    (directory / "adapter_config.json").write_text(json.dumps(settings))
    return model


def edited(source, directory, change):
    """Copies an adapter, whose tensors `change` alters in place."""
    directory.mkdir()
    change(tensors := load_file(source / "adapter_model.safetensors"))
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(tensors, directory / "adapter_model.safetensors")
    (directory / "adapter_config.json").write_text((source / "adapter_config.json").read_text())
    return directory
