import pytest

from benchmarks.load import mix
from benchmarks.load.engine import Engine
from tests.support.engines import engine, tiny_model

pytestmark = pytest.mark.usefixtures("main_device")


def test_the_mix_through_an_engine(tmp_path, main_device):
    tiny_model("qwen3", tmp_path)
    with engine(
        tmp_path, dtype="float16", max_num_seqs=64, block_size=16, num_gpu_blocks_override=128
    ) as llm:
        count, rounds = (2000, 10) if main_device.is_gpu else (200, 2)
        result = mix.run(Engine(llm), count, 64, seed=0, rounds=rounds)
    print(result)
    assert result["faults"] == {} and set(result["requests"]) == set(mix.KINDS)
