"""Quantizes a saved tiny model with each format's own tool or packer, never with our code.

A writer takes the float32 model and its directory. It rewrites the checkpoint, and leaves the
model holding the weights that the tool says the checkpoint stands for.
"""

import contextlib
import copy
import json
import re
import shutil
import zlib

import torch
from safetensors.torch import load_file, save_file


def linear_layers(model, keep=("lm_head",)):
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear) and not name.endswith(tuple(keep)):
            yield name, layer


@contextlib.contextmanager
def editing(directory, **settings):
    """Yields the checkpoint's tensors, to change. `settings` go into its quantization_config."""
    tensors = {name: t.clone() for name, t in load_file(directory / "model.safetensors").items()}
    yield tensors
    save_file(
        {name: t.contiguous() for name, t in tensors.items()}, directory / "model.safetensors"
    )
    config = json.loads((directory / "config.json").read_text())
    config["quantization_config"] = {**config.get("quantization_config", {}), **settings}
    (directory / "config.json").write_text(json.dumps(config))


def input_order(name, k):
    """A random order of a layer's columns. As in GPTQ, layers with one input have one order."""
    shared = re.sub("[qkv]_proj|gate_proj|up_proj", "", name)
    return torch.randperm(k, generator=torch.Generator().manual_seed(zlib.crc32(shared.encode())))


def vllm_packed(
    model, directory, layout, bits, group_size, symmetric, keep=("lm_head",), act_order=False
):
    """GPTQ or AWQ, by vLLM's packing utilities."""
    from vllm.model_executor.layers.quantization.utils import quant_utils
    from vllm.scalar_type import ScalarType

    middle = 1 << (bits - 1)
    kind = ScalarType.uint(bits, middle if symmetric else None)
    settings = {"bits": bits, "group_size": group_size, "lm_head": "lm_head" not in keep}
    if layout == "awq":
        settings |= {"quant_method": "awq", "zero_point": True, "version": "GEMM"}
    else:
        settings |= {"quant_method": "gptq", "checkpoint_format": layout, "sym": symmetric}
        settings |= {"desc_act": act_order}
    with editing(directory, **settings) as tensors:
        for name, layer in linear_layers(model, keep):
            n, k = layer.weight.shape
            order = input_order(name, k) if act_order else torch.arange(k)
            restored, codes, scales, zeros = quant_utils.quantize_weights(
                layer.weight.data.T[order].half(), kind, group_size, zero_points=not symmetric
            )
            restored, codes = restored[order.argsort()], codes[order.argsort()]
            layer.weight.data = restored.T.float()
            zeros = torch.full(scales.shape, middle) if symmetric else zeros
            if layout == "awq":
                words = quant_utils.awq_pack(codes, bits, k, n)
                zeros = quant_utils.awq_pack(zeros, bits, len(zeros), n)
            else:
                words = quant_utils.gptq_pack(codes, bits, k, n)
                zeros = (zeros - int(layout == "gptq")) % (2 * middle)
                zeros = quant_utils.pack_cols(zeros, bits, len(zeros), n)
                tensors[f"{name}.g_idx"] = order.argsort().int() // (k // len(scales))
            del tensors[f"{name}.weight"]
            tensors |= {f"{name}.qweight": words, f"{name}.qzeros": zeros, f"{name}.scales": scales}


def _ranges(weight, arguments):
    """The least and the greatest value under each scale."""
    n, k = weight.shape
    height, width = {
        "tensor": (n, k),
        "channel": (1, k),
        "group": (1, arguments.group_size),
        "tensor_group": (1, arguments.group_size),
        "block": arguments.block_structure,
    }[arguments.strategy]
    padded = torch.nn.functional.pad(weight, (0, -k % width, 0, -n % height))
    blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    return blocks.amin((1, 3)), blocks.amax((1, 3))


def compressed(
    model, directory, preset, ignore=("lm_head",), weights=None, inputs=None, others=None
):
    """By compressed-tensors, from one of its presets with some arguments changed. `others` gives
    the layers that match a pattern another preset, and perhaps a group size."""
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = quantization.preset_name_to_scheme(preset, ["Linear", "re:.*lm_head"])
    for name, changes in (("weights", weights), ("input_activations", inputs)):
        if changes:
            old = getattr(scheme, name).model_dump(exclude={"observer", "zp_dtype"})
            setattr(scheme, name, quantization.QuantizationArgs(**{**old, **changes}))
    groups = {"all": scheme}
    for pattern, (other, *size) in (others or {}).items():
        groups[pattern] = quantization.preset_name_to_scheme(other, [f"re:.*{pattern}$"])
        if size:
            groups[pattern].weights.group_size = size[0]
    config = quantization.QuantizationConfig(config_groups=groups, ignore=list(ignore))
    copied = copy.deepcopy(model)
    quantization.apply_quantization_config(copied, config)
    for name, layer in copied.named_modules():
        if not hasattr(layer, "weight_scale"):
            continue
        scheme = layer.quantization_scheme
        ranges, whole = _ranges(layer.weight.data, scheme.weights), None
        if hasattr(layer, "weight_global_scale"):
            whole = layer.weight_global_scale.data = generate_gparam(*layer.weight.data.aminmax())
        scale, zero = calculate_qparams(*ranges, scheme.weights, whole)
        layer.weight_scale.data = scale.reshape(layer.weight_scale.shape)
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.data = zero.reshape(layer.weight_zero_point.shape)
        if hasattr(layer, "input_scale"):
            layer.input_scale.data.fill_(8 / 127)
        model.get_submodule(name).weight.data = quantization.fake_quantize(
            layer.weight.data,
            layer.weight_scale.data,
            getattr(layer, "weight_zero_point", None),
            scheme.weights,
            global_scale=whole,
        )
    compressor = ModelCompressor.from_pretrained_model(copied)
    compressor.compress_model(copied)
    save_file(
        {name: t.contiguous().clone() for name, t in copied.state_dict().items()},
        directory / "model.safetensors",
    )
    compressor.update_config(str(directory))


def compressed_in_act_order(model, directory):
    """As compressed-tensors wrote `actorder: group` before it dropped that: the weight's columns
    are in their own order, and weight_g_idx gives their groups."""
    from compressed_tensors.compressors import pack_to_int32, unpack_from_int32

    compressed(model, directory, "W4A16")
    groups = json.loads((directory / "config.json").read_text())["quantization_config"]
    for group in (groups := groups["config_groups"]).values():
        group["weights"]["actorder"] = "group"
    with editing(directory, config_groups=groups) as tensors:
        for name, layer in linear_layers(model):
            order, packed = input_order(name, layer.weight.shape[1]), f"{name}.weight_packed"
            codes = unpack_from_int32(tensors[packed], 4, layer.weight.shape)
            tensors[packed] = pack_to_int32(codes[:, order], 4)
            tensors[f"{name}.weight_g_idx"] = order.int() // 128
            layer.weight.data = layer.weight.data[:, order]


def _repackaged(directory, settings, change, side_file=None):
    """Turns a compressed-tensors checkpoint into another tool's. `change` takes a tensor's name
    within its layer and the tensor, and gives both anew."""
    with editing(directory) as tensors:
        for name in [name for name in tensors if "_proj." in name]:
            layer, _, own = name.rpartition(".")
            own, tensor = change(own, tensors.pop(name))
            tensors[f"{layer}.{own}"] = tensor
    config = json.loads((directory / "config.json").read_text())
    del config["quantization_config"]
    if side_file:
        (directory / side_file).write_text(json.dumps(settings))
    else:
        config["quantization_config"] = settings
    (directory / "config.json").write_text(json.dumps(config))


def modelopt(model, directory, algorithm, side_file=False):
    """ModelOpt's names, shapes and config, on compressed-tensors' rounding. Its older releases
    keep the config in a side file. Mixed precision has attention in FP8 and the rest in NVFP4."""
    presets = {"FP8": "FP8", "FP8_PB_WO": "FP8_BLOCK", "NVFP4": "NVFP4", "MIXED_PRECISION": "NVFP4"}
    mixed = algorithm == "MIXED_PRECISION"
    others = {"[qkvo]_proj": ("FP8",)} if mixed else None
    compressed(model, directory, presets[algorithm], others=others)

    def change(name, tensor):
        if name == "weight_global_scale":
            return "weight_scale_2", 1 / tensor.reshape(())
        if name == "weight_scale" and algorithm == "FP8_PB_WO":
            return name, tensor[:, None, :, None]
        renamed = {"weight_packed": "weight", "input_global_scale": "input_scale"}
        return renamed.get(name, name), tensor.reshape(()) if tensor.numel() == 1 else tensor

    settings = {"quant_algo": algorithm, "exclude_modules" if side_file else "ignore": ["lm_head"]}
    if mixed:
        settings["quantized_layers"] = {
            name: {"quant_algo": "FP8" if "self_attn" in name else "NVFP4"}
            for name, _ in linear_layers(model)
        }
    settings = {"quantization": settings} if side_file else {"quant_method": "modelopt", **settings}
    settings["producer"] = {"name": "modelopt"}
    _repackaged(directory, settings, change, side_file and "hf_quant_config.json")


def quark(model, directory, dtype):
    """Quark's names, shapes and config, on compressed-tensors' rounding, with the scales that it
    stores for an fp8 KV cache."""
    compressed(model, directory, {"fp4": "MXFP4A16", "fp8_e4m3": "FP8_DYNAMIC"}[dtype])
    weight = {"dtype": dtype, "qscheme": "per_channel"}
    if dtype == "fp4":
        weight |= {"qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
    settings = {"quant_method": "quark", "global_quant_config": {"weight": weight}}
    _repackaged(
        directory,
        settings | {"exclude": ["lm_head"], "export": {"kv_cache_group": ["*k_proj", "*v_proj"]}},
        lambda name, tensor: (name.removesuffix("_packed"), tensor.squeeze(-1)),
    )
    with editing(directory) as tensors:
        for name, _ in linear_layers(model):
            if name.endswith(("k_proj", "v_proj")):
                tensors[f"{name}.output_scale"] = torch.tensor(0.25 if "k_proj" in name else 0.5)


def block_fp8(model, directory):
    """DeepSeek's and Qwen's packaging of compressed-tensors' 128 x 128 blocks."""
    compressed(model, directory, "FP8_BLOCK")
    config = json.loads((directory / "config.json").read_text())
    del config["quantization_config"]
    (directory / "config.json").write_text(json.dumps(config))
    settings = {"activation_scheme": "dynamic", "weight_block_size": [128, 128], "fmt": "e4m3"}
    with editing(directory, quant_method="fp8", **settings) as tensors:
        for name in [name for name in tensors if name.endswith("weight_scale")]:
            tensors[f"{name}_inv"] = tensors.pop(name)


def auto_round(model, directory, layout, **settings):
    """By auto-round without tuning. It exports the same rounding twice: packed, and as floats."""
    import transformers
    from auto_round import AutoRound

    from tests.support.engines import SMOL

    def export(form):
        tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
        options = {"iters": 0, "disable_opt_rtn": True, "device_map": "cpu", **settings}
        options["amp"] = False  # on a CPU that has bf16, it would round the floats to that
        tool = AutoRound(copy.deepcopy(model).half(), tokenizer=tokenizer, **copy.deepcopy(options))
        target = directory / form.replace(":", "-")
        tool.quantize_and_save(str(target), format=form)
        return next(target.rglob("config.json")).parent

    with contextlib.chdir(directory):  # it leaves a work folder behind
        packed, floats = export(layout), export("fake")
    restored = {}
    for path in floats.glob("*.safetensors"):
        restored |= load_file(path)
    model.load_state_dict(restored)
    (directory / "model.safetensors").unlink()
    for path in (*packed.glob("model*"), packed / "config.json"):
        shutil.copy(path, directory)


def with_separate_experts(write, model, directory):
    """Runs a writer on a MoE model. Transformers stacks its experts in memory, but the tools want
    each to be a linear layer, as in the checkpoint. Gives the model that the result stands for."""
    tree = torch.nn.Module()
    tree.config = model.config
    for name, tensor in load_file(directory / "model.safetensors").items():
        *path, attribute = name.split(".")
        layer = tree
        for part in path:
            if not hasattr(layer, part):
                layer.add_module(
                    part,
                    torch.nn.Linear(1, 1, bias=False) if "_proj" in part else torch.nn.Module(),
                )
            layer = getattr(layer, part)
        setattr(layer, attribute, torch.nn.Parameter(tensor.clone()))
        if isinstance(layer, torch.nn.Linear) and attribute == "weight":
            layer.out_features, layer.in_features = tensor.shape
    write(tree, directory)
    return (
        type(model).from_pretrained(None, config=model.config, state_dict=tree.state_dict()).eval()
    )


def gpt_oss_mxfp4(model, directory):
    """Random codes, whose meaning Transformers' own decoder gives."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    with editing(directory, quant_method="mxfp4") as tensors:
        for name, parameter in model.named_parameters():
            if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
                count, k, n = tensors.pop(name).shape
                blocks = torch.randint(256, (count, n, k // 32, 16), dtype=torch.uint8)
                scales = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
                tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
                parameter.data = convert_moe_packed_tensors(blocks, scales).float().cpu()
