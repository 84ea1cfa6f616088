"""Quantizes a checkpoint one tensor at a time, and writes the new one."""

import json
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from tqdm import tqdm
from vllm import EngineArgs
from vllm.config import VllmConfig

from vllm_arc import envs
from vllm_arc.cli.arguments import plain_errors
from vllm_arc.cli.quantize import layout, source
from vllm_arc.cli.quantize.survey import Matrix, matrices_to_quantize
from vllm_arc.config import additional_config
from vllm_arc.gguf.locate import names_gguf
from vllm_arc.ops import quantize
from vllm_arc.ops.kernel_lookup import instance_name
from vllm_arc.quantization.weights import check_weight
from vllm_arc.selftest import startup_gate

SHARD_BYTES = 1 << 30  # a shard is held in memory until it is written


def _engine_config(directory: Path, scheme: str, dtype: str | None) -> VllmConfig:
    """Returns the config of an engine that would quantize this model while loading."""
    if not (path := directory / "config.json").is_file():
        raise ValueError(f"{directory} has no config.json")
    try:
        settings = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    side_files = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")
    if settings.get("quantization_config") or any((directory / n).exists() for n in side_files):
        raise ValueError("This checkpoint is quantized already. Serve it, or name the 16-bit one")
    if settings.get("is_encoder_decoder"):
        raise ValueError(f"vllm-arc cannot save {settings.get('model_type')}, an encoder-decoder")
    arguments = EngineArgs(
        str(directory),
        quantization=scheme,
        dtype=dtype or "auto",
        config_format="hf",
        language_model_only=True,  # towers stay in 16 bits
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=-1,
    )
    with plain_errors():
        return arguments.create_engine_config()


def _in_order(names: Iterable[str]) -> list[str]:
    """Sorts names with their numbers as numbers, so that a shard holds neighbouring layers."""
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(6), name))


def _converted(
    checkpoint: source.Checkpoint,
    matrices: Mapping[str, list[Matrix]],
    group_sizes: Mapping[str, int],
    scheme: str,
    dtype: torch.dtype,
) -> Iterator[dict[str, Tensor]]:
    """Yields the new checkpoint's tensors, in sets that belong in one shard."""
    total = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    with tqdm(desc="Quantizing", total=total, unit="B", unit_scale=True, disable=None) as progress:
        for name in _in_order(checkpoint.tensors):
            tensor = checkpoint.read(name)
            if name not in matrices:
                yield {name: tensor}
            for matrix in matrices.get(name, ()):
                weight = quantize.in_pieces(quantize.SCHEMES[scheme], matrix.within(tensor), dtype)
                try:
                    check_weight(weight, dtype)
                    if not all(
                        bound.to(dtype).isfinite() for bound in matrix.within(tensor).aminmax()
                    ):
                        raise ValueError(f"its weights are not all finite in {dtype}")
                except ValueError as error:
                    raise ValueError(f"{matrix.layer} cannot be quantized: {error}") from None
                parts = layout.tensors_of(weight, group_sizes[matrix.layer])
                yield {f"{matrix.layer}.{own}": part for own, part in parts.items()}
            progress.update(tensor.nbytes)


def _shards(sets: Iterable[dict[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """Yields one dictionary again and again, so that no full shard outlives its turn."""
    shard: dict[str, Tensor] = {}
    held = 0
    for tensors in sets:
        size = sum(tensor.nbytes for tensor in tensors.values())
        if shard and held + size > SHARD_BYTES:
            yield shard
            shard.clear()
            held = 0
        shard |= tensors
        held += size
    yield shard


def _write_weights(sets: Iterable[dict[str, Tensor]], out: Path) -> int:
    """Writes the shards and their index, and returns the bytes of their tensors."""
    contents, total = [], 0
    for number, shard in enumerate(_shards(sets)):
        try:
            save_file(shard, out / str(number), metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"The weights could not be written: {error}") from None
        contents.append(list(shard))
        total += sum(tensor.nbytes for tensor in shard.values())
    files: dict[str, str] = {}
    for number, names in enumerate(contents):
        part = f"-{number + 1:05}-of-{len(contents):05}" * (len(contents) > 1)
        path = (out / str(number)).rename(out / f"model{part}.safetensors")
        path.chmod(out.stat().st_mode & 0o666)  # safetensors ignores the umask
        files |= dict.fromkeys(names, path.name)
    if len(contents) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": files}
        (out / source.INDEX).write_text(json.dumps(index, indent=2))
    return total


def _check_disk(out: Path, needed: float) -> None:
    if needed > (free := shutil.disk_usage(out).free):
        raise OSError(
            f"The checkpoint needs {needed / 2**30:.2f} GiB, but the disk has "
            f"{free / 2**30:.2f} GiB free"
        )


def convert(
    model: str, out: Path, scheme: str, dtype: str | None, revision: str | None
) -> dict[str, int]:
    """Writes the quantized checkpoint into the empty directory `out`, and returns its sizes."""
    if names_gguf(model):
        raise ValueError("vllm-arc cannot save a GGUF file anew. Serve it, or name the original")
    # What the config alone refuses is refused before the weights are downloaded.
    config = _engine_config(source.directory_of(model, revision, False), scheme, dtype)
    checkpoint = source.open_checkpoint(source.directory_of(model, revision, True))
    matrices = matrices_to_quantize(config, checkpoint.tensors)
    every = [matrix for some in matrices.values() for matrix in some]
    if not every:
        raise ValueError(f"--quantization {scheme} would quantize nothing in {model}")
    kept = {name: tensor for name, tensor in checkpoint.tensors.items() if name not in matrices}
    settings = json.loads((checkpoint.directory / "config.json").read_bytes())
    architecture = (settings.get("architectures") or config.model_config.architectures)[0]
    stored = layout.describe(checkpoint.directory, architecture, scheme, every, kept)
    codes = sum(matrix.view.numel() for matrix in every) * (layout.BITS[scheme] + 0.125) / 8
    _check_disk(out, codes + sum(tensor.nbytes for tensor in kept.values()))

    served_in = config.model_config.dtype
    if envs.selftest():
        startup_gate.admit_kernels({instance_name("search_int4", served_in)}, served_in, "auto")
    size = _write_weights(
        _converted(checkpoint, matrices, stored.group_sizes, scheme, served_in), out
    )
    for path in checkpoint.companions():
        copy = shutil.copytree if path.is_dir() else shutil.copyfile
        copy(path, out / path.name)
    # vLLM builds a multimodal model's text part from the text_config alone.
    for part in (settings, settings.get("text_config", {})):
        part.pop("torch_dtype", None)
        part["dtype"] = str(served_in).removeprefix("torch.")
        part[additional_config.SAVED_SCHEME] = {"version": 1, "scheme": scheme}
    settings["quantization_config"] = stored.settings
    (out / "config.json").write_text(json.dumps(settings, indent=2))
    original = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    return {"quantized_matrices": len(every), "bytes": size, "original_bytes": original}
