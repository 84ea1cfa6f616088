"""Finding and reading a file, in any of the forms that people have, and refusing a bad one."""

import hashlib
import json
import re
import shutil
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import gguf
import huggingface_hub
import pytest
import torch
import transformers
from vllm import EngineArgs
from vllm.transformers_utils import repo_utils

from tests.support import gguf_files
from vllm_arc.gguf import architectures, dialects, directory, tensors


def config_of(model, **options):
    return EngineArgs(str(model), max_model_len=64, **options).create_engine_config().model_config


def model_in(path):
    """Returns all that an engine gets of a file: its config, and its tensors' values."""
    file = dialects.read(path)
    blocks = tensors.by_block(file)
    values = {name: tensor.floats() for block in blocks for name, tensor in block.items()}
    return architectures.config_of(file), values


def assert_same_model(path, other):
    (config, values), (expected_config, expected) = model_in(path), model_in(other)
    assert config == expected_config
    torch.testing.assert_close(values, expected, rtol=0, atol=0)


@pytest.fixture
def parts(llama, tmp_path):
    prefix = tmp_path / "Q4_K_M" / "tiny-Q4_K_M"
    prefix.parent.mkdir()
    gguf_files.run("llama-gguf-split", "--split-max-tensors", 8, llama[2], prefix)
    return sorted(prefix.parent.iterdir())


def test_any_part_names_a_split_file(parts, llama):
    assert len(parts) == 3
    assert_same_model(parts[1], llama[2])
    assert config_of(parts[2]).hf_config.gguf_path == str(parts[0])


def test_a_missing_part_is_named(parts):
    parts[1].unlink()
    with pytest.raises(ValueError, match=r"has 3 parts, and lacks tiny-Q4_K_M-00002-of-00003.gguf"):
        config_of(parts[0])
    with pytest.raises(ValueError, match="it is one of 3 parts"):
        config_of(parts[0].rename(parts[0].with_name("renamed.gguf")))


def test_parts_that_do_not_belong_together_are_refused(parts):
    shutil.copy(parts[1], parts[2])
    with pytest.raises(ValueError, match="parts do not belong together"):
        config_of(parts[0])


@pytest.mark.parametrize(
    ("kept", "problem"),
    [
        (0, "is not a GGUF file"),
        (4, "header is truncated"),
        (100, "header is truncated"),
        (3000, "header is truncated"),
        (-100, r"it is truncated, with [\d,]+ of [\d,]+ bytes"),
    ],
)
def test_a_truncated_file_is_named(kept, problem, llama, tmp_path):
    (path := tmp_path / "cut.gguf").write_bytes(llama[2].read_bytes()[:kept])
    with pytest.raises(ValueError, match=f"cut.gguf: .*{problem}.* Download it again"):
        config_of(path)


def test_a_type_from_the_future_is_named(llama, tmp_path):
    data = llama[2].read_bytes()
    entry = b"output_norm.weight" + struct.pack("<IQ", 1, 256)
    (path := tmp_path / "new.gguf").write_bytes(data.replace(entry + b"\0", entry + b"\xc8"))
    with pytest.raises(ValueError, match=r"output_norm.weight has ggml's type 200"):
        config_of(path)


@pytest.mark.parametrize(
    ("keys", "added", "problem"),
    [
        ({"general.architecture": "falcon"}, {}, "architecture 'falcon' .* These are: llama, "),
        ({"llama.block_count": None}, {}, "metadata lacks block_count"),
        ({"llama.attention.causal": False}, {}, "not causal"),
        ({"prism.hadamard.version": 1}, {}, "Hadamard"),
        ({}, {"rope_freqs.weight": torch.linspace(1, 8, 32)}, "not Llama 3's RoPE"),
        ({}, {"blk.0.attn_sub_norm.weight": torch.ones(4)}, "no place for .* blk.0.attn_sub_norm"),
        ({}, {"output_norm.weight": torch.ones(256).int()}, "output_norm.weight has the type I32"),
    ],
)
def test_what_is_not_served_is_named(keys, added, problem, llama, tmp_path):
    keys = {key: value for key, value in (llama[0] | keys).items() if value is not None}
    with pytest.raises(ValueError, match=f"model.gguf: .*{problem}"):
        config_of(gguf_files.write(tmp_path / "model.gguf", keys, llama[1] | added))


def test_options(llama, tmp_path):
    path = llama[2]
    config = config_of(path, quantization="gguf", load_format="gguf", tokenizer=str(path))
    assert (config.served_model_name, config.quantization) == (str(path), "gguf")
    assert config.tokenizer == config.model
    for options, refusal in (
        ({"load_format": "dummy"}, "cannot have --load-format dummy"),
        ({"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}, "no MTP layer"),
        ({"hf_config_path": str(tmp_path)}, "--hf-overrides"),
        ({"quantization": "sym_int4"}, r"gguf.* does not match.*sym_int4"),
    ):
        with pytest.raises(ValueError, match=refusal):
            config_of(path, **options)
    with pytest.raises(ValueError, match=r"There is no file .*absent.gguf"):
        config_of(tmp_path / "absent.gguf")


def test_a_changed_file_gets_a_new_tokenizer(llama, tmp_path):
    keys, stored, _ = llama
    path, found = tmp_path / "model.gguf", []
    for pre in ("qwen2", "gpt-2"):
        gguf_files.write(path, keys | {"tokenizer.ggml.pre": pre}, stored)
        found.append(Path(config_of(path).tokenizer, "tokenizer.json").read_text())
    assert found[0] != found[1]


def test_joined_projections_are_split(tmp_path):
    keys, plain = gguf_files.contents(gguf_files.tiny_family("qwen3.5-moe", tmp_path))
    joined = dict(plain)
    for block, whole, dim, *modules in (
        (0, "attn_qkv_gate", 0, "attn_qkv", "attn_gate"),
        (0, "ssm_beta_alpha", 0, "ssm_beta", "ssm_alpha"),
        (1, "attn_qkv", 0, "attn_q", "attn_k", "attn_v"),
        (2, "ffn_gate_up_exps", 1, "ffn_gate_exps", "ffn_up_exps"),
    ):
        pieces = [joined.pop(f"blk.{block}.{module}.weight") for module in modules]
        joined[f"blk.{block}.{whole}.weight"] = torch.cat(pieces, dim)
    assert_same_model(
        gguf_files.write(tmp_path / "joined.gguf", keys, joined),
        gguf_files.write(tmp_path / "plain.gguf", keys, plain),
    )


def test_ollamas_gpt_oss(tmp_path):
    keys, plain = gguf_files.contents(gguf_files.tiny_family("gpt-oss", tmp_path))
    own = {key.replace("gpt-oss", "gptoss"): value for key, value in keys.items()}
    own |= {"general.architecture": "gptoss"}
    del own["gptoss.rope.scaling.type"], own["gptoss.expert_feed_forward_length"]
    renamed = {
        name.replace("attn_output", "attn_out")
        .replace("sinks.weight", "sinks")
        .replace("post_attention_norm", "ffn_norm"): tensor
        for name, tensor in plain.items()
    }
    blob = gguf_files.write(tmp_path / "sha256-00", own, renamed)
    assert_same_model(blob, gguf_files.write(tmp_path / "plain.gguf", keys, plain))
    assert config_of(blob).architectures == ["GptOssForCausalLM"]


def test_ollamas_gemma3(tmp_path):
    model = gguf_files.tiny_family("gemma3", tmp_path, max_position_embeddings=131072)
    keys, plain = gguf_files.contents(model)
    own = {key: value for key, value in keys.items() if "rope." not in key and "chat" not in key}
    own |= {"gemma3.rope.global.freq_base": 1e5, "gemma3.rope.local.freq_base": 1e3}
    own["tokenizer.ggml.tokens"] = [*keys["tokenizer.ggml.tokens"], "<image_soft_token>"]
    blob = gguf_files.write(tmp_path / "sha256-00", own, plain | {"v.patch": torch.ones(4)})
    assert_same_model(blob, gguf_files.write(tmp_path / "plain.gguf", keys, plain))
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        directory.directory_of(dialects.read(blob), with_tokenizer=True)
    )
    assert len(tokenizer) == model.config.vocab_size
    turns = zip(("system", "user", "assistant", "user"), "abcd", strict=True)
    chat = [{"role": role, "content": text} for role, text in turns]
    assert tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True) == (
        f"{tokenizer.bos_token}<start_of_turn>user\na\n\nb<end_of_turn>\n<start_of_turn>model\n"
        "c<end_of_turn>\n<start_of_turn>user\nd<end_of_turn>\n<start_of_turn>model\n"
    )


REPOSITORY, COMMIT = "someone/tiny-GGUF", "c0" * 20


@pytest.fixture
def hub(parts, tmp_path, monkeypatch):
    """A hub on this machine with one repository. Gives the names of the files that were fetched."""
    files = {f"Q4_K_M/{part.name}": part.read_bytes() for part in parts}
    others = "tiny-UD-Q4_K_M", "mmproj-Q4_K_M", "a-Q8_0", "b-Q8_0", "tiny-IQ4_K_M"
    files |= {f"{name}.gguf": name.encode() for name in others}
    fetched = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0]
            name = path.partition("/resolve/")[2].partition("/")[2]
            if name:
                body = files.get(name)
                fetched.extend([name] * (self.command == "GET"))
            elif "/tree/" in path:
                listed = [
                    {"type": "file", "path": n, "size": len(b), "oid": hashlib.sha1(b).hexdigest()}
                    for n, b in files.items()
                ]
                body = json.dumps(listed).encode()
            else:
                listed = [{"rfilename": name} for name in files]
                body = json.dumps({"id": REPOSITORY, "sha": COMMIT, "siblings": listed}).encode()
            if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                body = body[int(wanted[1]) : int(wanted[2]) + 1]
            self.send_response(206 if wanted else 200 if body else 404)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("X-Error-Code", "" if body else "EntryNotFound")
            self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
            self.send_header("Content-Length", str(len(body or b"")))
            self.end_headers()
            if body and self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        for owner in (repo_utils, transformers.utils.hub):  # each keeps a client with its endpoint
            monkeypatch.setattr(owner, "_hf_api", None)
        repo_utils.list_repo_files.cache_clear()
        yield fetched
        server.shutdown()


def test_a_tag_fetches_its_parts_and_nothing_else(hub, parts, llama, monkeypatch):
    config = config_of(f"{REPOSITORY}:q4_k_m")
    assert sorted(hub) == [f"Q4_K_M/{part.name}" for part in parts]
    assert config.served_model_name == f"{REPOSITORY}:q4_k_m"
    assert_same_model(Path(config.hf_config.gguf_path), llama[2])
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert config_of(f"{REPOSITORY}:Q4_K_M").model == config.model
    assert len(hub) == len(parts)


def test_fit_takes_only_the_header_from_the_hub(hub, parts, tmp_path, monkeypatch, capfd):
    from vllm_arc import cli
    from vllm_arc.gguf import remote

    header = min(tensor.data_offset for tensor in gguf.GGUFReader(parts[0]).tensors)
    monkeypatch.setattr(remote, "_HEADER_BYTES", int(header))
    reports = []
    for name in (parts[0], f"hf.co/{REPOSITORY}:Q4_K_M"):
        assert cli.main(["fit", str(name), "--card", "b580", "--json"]) == 0
        reports.append(json.loads(capfd.readouterr().out))
    assert reports[0]["formats"] == reports[1]["formats"]
    assert [row["weights"] for row in reports[1]["formats"]] == ["gguf"]
    assert reports[1]["command"].startswith(f"vllm serve {REPOSITORY}:Q4_K_M ")
    assert not list((tmp_path / "hub").rglob("*.gguf"))

    names = [f"Q4_K_M/{part.name}" for part in parts]
    copy = dialects.read(remote.headers(REPOSITORY, names[0], None, tmp_path / "copy"))
    whole = dialects.read(parts[0]).tensors
    assert torch.equal(copy.tensor("rope_freqs.weight").data, whole["rope_freqs.weight"].data)
    assert not copy.tensor("token_embd.weight").data[-1].any()


@pytest.mark.parametrize(
    ("tag", "refusal"),
    [
        (":Q5_0", r"no GGUF file for 'Q5_0'. Choose among .*a-Q8_0.gguf, .*UD-Q4_K_M.gguf\.$"),
        (":Q8_0", r"several GGUF files for 'Q8_0'. Choose among a-Q8_0.gguf, b-Q8_0.gguf\.$"),
        ("", f"holds GGUF files. .* as in {REPOSITORY}:Q4_K_M"),
    ],
)
def test_an_unclear_name_lists_the_choices(tag, refusal, hub):
    with pytest.raises(ValueError, match=refusal):
        config_of(REPOSITORY + tag)
    assert not [name for name in hub if name.endswith(".gguf")]


def test_a_directory_takes_a_tag_too(parts, tmp_path):
    assert config_of(f"{tmp_path}:Q4_K_M").hf_config.gguf_path == str(parts[0])
