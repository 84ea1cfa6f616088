"""What earlier releases offered still resolves, through vllm_arc/aliases/table.py.

released_api.txt is the output of tests.support.public_api for the released source."""

import ast
import dataclasses
import functools
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.support.public_api import assigned_attributes
from vllm_arc.aliases import call_forms, table

ROOT = Path(__file__).parents[2]
RELEASED = Path(__file__).with_name("released_api.txt").read_text().splitlines()


@functools.cache
def instance_attributes(owner):
    ours = [one for one in owner.__mro__ if one.__module__.startswith(("vllm_arc", "tools"))]
    return {
        name
        for one in {owner, *ours}
        for name in (
            *vars(one).get("__annotations__", ()),
            *assigned_attributes(ast.parse(inspect.getsource(one))),
        )
    }


def row(rows, defined):
    return rows.get(f"{defined.__module__}:{defined.__qualname__}", {})


def accepted_parameters(defined, is_method):
    """Returns today's signature, and the old names that the table gives to its parameters."""
    signature = inspect.signature(defined)
    if is_method:
        signature = signature.replace(parameters=list(signature.parameters.values())[1:])
    if inspect.isclass(defined):
        defined = defined.__init__ if inspect.isfunction(defined.__init__) else defined.__new__
    return signature, row(table.ARGUMENTS, defined)


def check_call(signature, renamed, released, then_inputs=False):
    """Every call that the released parameters allowed must bind, each value to its own name."""
    positional, _, keywords = (re.findall(r"\w+=?", part) for part in released.partition("*"))
    today = {one: renamed.get(one.rstrip("="), one.rstrip("=")) for one in positional + keywords}
    if then_inputs:  # `*inputs` followed the released parameters, and each input has a name now
        assert list(signature.parameters)[: len(today)] == list(today.values())
        assert all(one.kind is not one.KEYWORD_ONLY for one in signature.parameters.values())
        return
    by_name = {name: name for name in today.values()}
    unnamed = [by_name.pop(today[one]) for one in re.findall(r"\w+=?", released.rpartition("/")[0])]
    signature.bind(*unnamed, **by_name)
    required = {name for one, name in today.items() if not one.endswith("=")}
    signature.bind(*unnamed, **{name: name for name in by_name.keys() & required})
    bound = signature.bind(
        *map(today.get, positional), **{today[one]: today[one] for one in keywords}
    )
    for name, value in bound.arguments.items():
        assert value == name or isinstance(value, tuple | dict), f"{value} now goes to {name}"


def check(line):
    module, name, member, parameters = re.fullmatch(
        r"([\w.]+)(?::(\w+))?(?:\.(\w+))?(?:\((.*)\))?", line
    ).groups()
    found, is_method = importlib.import_module(module), False
    if name:
        found = getattr(found, name)
    if member:
        for owner in found.__mro__:
            member = row(table.MEMBERS, owner).get(member, member)
        if not hasattr(found, member):
            assert member in instance_attributes(found), f"there is no attribute {member}"
            return
        is_method = inspect.isfunction(inspect.getattr_static(found, member))
        found = getattr(found, member)
    if parameters is not None:
        is_op = module.startswith(("vllm_arc.layers", "vllm_arc.compilation.passes"))
        then_inputs = is_op and member in ("run", "empty_outputs", "attend")
        check_call(*accepted_parameters(found, is_method), parameters, then_inputs)


def test_the_released_api_resolves():
    broken = []
    for line in RELEASED:
        try:
            check(line)
        except (ImportError, AttributeError, TypeError, AssertionError) as error:
            broken.append(f"{line}: {error}")
    assert not broken, "Add rows to vllm_arc/aliases/table.py for:\n" + "\n".join(broken)


def test_old_names_reach_the_same_objects():
    from vllm_arc.ops import cache_formats, kv_cache_formats
    from vllm_arc.ops.gated_delta import DeltaRule, GatedDeltaParams

    assert cache_formats is kv_cache_formats is sys.modules["vllm_arc.ops.cache_formats"]
    assert cache_formats.__name__ == cache_formats.__spec__.name == "vllm_arc.ops.kv_cache_formats"
    assert cache_formats.Packing is kv_cache_formats.KVCacheFormat
    with pytest.raises(AttributeError, match="has no attribute 'Unknown'"):
        _ = cache_formats.Unknown

    weight, ones = torch.zeros(4, 384), torch.ones(1)
    rule = DeltaRule(
        1,
        128,
        taps=weight,
        decay_rates=ones,
        step_bias=ones,
        norm_weight=torch.ones(128),
        epsilon=0.1,
    )
    assert type(rule) is GatedDeltaParams and rule.taps is rule.conv_weight is weight
    assert dataclasses.replace(rule, taps=weight + 1).conv_weight.all()


def test_a_module_that_was_split_up_is_stood_in_for():
    from vllm_arc.compat import prepare_worker

    from vllm_arc import compat
    from vllm_arc.patches import worker

    assert compat.prepare_worker is prepare_worker is worker.prepare_worker
    assert not hasattr(compat, "unknown")
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("vllm_arc.unknown")


@pytest.mark.parametrize(
    "statement",
    [
        "from tools.targets import LATENT_SIZE, MLA_HEAD_SIZE; assert LATENT_SIZE == MLA_HEAD_SIZE",
        "import benchmarks, importlib.util; assert importlib.util.find_spec('benchmarks.cliffs')",
        "import runpy, vllm_arc; assert 'Offload' in runpy.run_module('vllm_arc.options')",
    ],
)
def test_old_names_resolve_in_a_new_process_with_the_standard_library_alone(statement):
    subprocess.run([sys.executable, "-S", "-c", statement], cwd=ROOT, check=True)


def test_layer_ops_take_their_inputs_in_the_released_order(main_device):
    from tests.kernels.test_moe import Layer
    from vllm_arc.compilation.passes import attention
    from vllm_arc.layers.moe import Mixture
    from vllm_arc.layers.rotary import Rotary
    from vllm_arc.ops.moe.mlp import expert_mlp
    from vllm_arc.ops.qk_norm_rope import Rotation

    layer = Layer(torch.float16)
    experts, (x, *chosen) = layer.assemble(), layer.inputs(1)
    assert torch.equal(Mixture(experts, None)(x, *chosen, x), expert_mlp(x, experts, *chosen, x))

    angles, positions = torch.rand(2, 16).to(x), torch.tensor([1], device=x.device)
    rope = Rotary(Rotation(angles.cos(), angles.sin()), 32)
    assert torch.equal(rope(x, positions), rope(x, x, positions)[0])

    attend = mock.Mock()
    for tables, given, expected in (
        (rope.rope, "qkvpg", (*"qkvp", None, None, "g")),
        (None, "qkvcsg", (*"qkv", None, *"csg")),
    ):
        op = attention.EnterAndAttend(None, tables, None, gated=True)
        call_forms._fused_attention(attend, op, "out", *given)
        attend.assert_called_with(op, "out", *expected)
