"""MoE layers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from vllm.distributed import get_dp_group, get_tp_group, tensor_model_parallel_all_reduce
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import LinearBase

from vllm_arc.device import current_device
from vllm_arc.layers.kernel_report import LayerBinding
from vllm_arc.layers.layer_op import LayerOp
from vllm_arc.layers.linear import LinearOp
from vllm_arc.layers.rebinding import Rebinding
from vllm_arc.ops.deferred_norm import DeferredNorm, NormWeights
from vllm_arc.ops.kernel_lookup import instance_name
from vllm_arc.ops.moe import adapters as expert_adapters
from vllm_arc.ops.moe.expert_gemv import SharedExperts, expert_gemv, max_tokens
from vllm_arc.ops.moe.experts import Experts
from vllm_arc.ops.moe.mlp import expert_mlp
from vllm_arc.ops.moe.offload import OffloadedExperts
from vllm_arc.ops.moe.routing import Routing, route


@dataclass(frozen=True)
class SharedMLP:
    """The shared experts as linear layers, and as the expert GEMV reads the same weights."""

    gate_up: LinearOp
    down: LinearOp
    weights: SharedExperts


@dataclass(eq=False)
class MoEOp(LayerOp):
    """Routes each token to its top-k experts, and sums their weighted outputs."""

    experts: Experts
    routing: Routing | None  # None in a PreroutedMoEOp
    shared_scale: float = 1.0
    expert_map: Tensor | None = None  # int32 [experts]: each one's index on this rank, or -1
    dp_communicator: Any = None  # set if the experts are spread over data parallel ranks
    shared_mlp: SharedMLP | None = None  # set by the pass that takes over computing `shared`
    adapters: expert_adapters.ExpertAdapters | None = None

    @property
    def max_fused_rows(self) -> int:
        """The most tokens at which the layer runs on run_gemv()."""
        assert self.routing
        if self.dp_communicator or self.adapters:
            return 0
        return max_tokens(self.experts, self.routing.top_k)

    def run(
        self,
        x: Tensor | DeferredNorm,  # [tokens, hidden]
        router_logits: Tensor,  # [tokens, experts]
        shared: Tensor | None = None,  # [tokens, hidden], the shared experts' output
        shared_gate: Tensor | None = None,  # [tokens, 1], logits whose sigmoid multiplies that
    ) -> Tensor:
        """Returns [tokens, hidden], which includes `shared` times `shared_scale`."""
        assert self.routing
        if isinstance(x, DeferredNorm) or len(x) <= self.max_fused_rows:
            return self.run_gemv(x, router_logits, shared, shared_gate)[0]
        if self.shared_mlp:
            shared = self.shared_mlp.down.run(self.shared_mlp.gate_up.run(x))
        topk_ids, topk_weights = route(router_logits, self.routing)
        return self._all_experts(x, topk_ids, topk_weights, shared, shared_gate)

    def run_gemv(
        self,
        x: Tensor | DeferredNorm,
        router_logits: Tensor,
        shared: Tensor | None,
        shared_gate: Tensor | None,
        residual: Tensor | None = None,  # [tokens, hidden]
        norm: NormWeights | None = None,
    ) -> tuple[Tensor, DeferredNorm | None]:
        """Returns what `run` does plus the residual, and the deferred `norm` of that sum."""
        assert self.routing
        topk_ids, topk_weights = route(router_logits, self.routing)
        return expert_gemv(
            x,
            self.experts,
            self._local_ids(topk_ids),
            topk_weights,
            self.shared_mlp.weights if self.shared_mlp else shared,
            self.shared_scale,
            shared_gate,
            residual,
            norm,
        )

    def empty_outputs(self, x: Tensor, *_: Tensor | None) -> list[Tensor]:
        return [x.new_empty(x.shape)]

    def _all_experts(
        self,
        x: Tensor,
        topk_ids: Tensor,
        weights: Tensor,
        shared: Tensor | None = None,
        shared_gate: Tensor | None = None,
    ) -> Tensor:
        if self.dp_communicator is None:
            ids = self._local_ids(topk_ids)
            added = shared, self.shared_scale, shared_gate
            return expert_mlp(x, self.experts, ids, weights, *added, self.adapters)
        # Every rank runs its experts on the tokens of all ranks, padded to one count.
        most = max(get_forward_context().dp_metadata.num_tokens_across_dp_cpu.tolist())
        padding, start = (0, 0, 0, most - len(x)), most * self.dp_communicator.rank_in_group
        all_x, all_ids, all_weights = (
            self.dp_communicator.all_gather(pad(own, padding), 0) for own in (x, topk_ids, weights)
        )
        part = expert_mlp(all_x, self.experts, self._local_ids(all_ids), all_weights)
        out = self.dp_communicator.all_reduce(part)[start : start + len(x)]
        return out if shared is None else out.add(shared, alpha=self.shared_scale)

    def _local_ids(self, topk_ids: Tensor) -> Tensor:
        if self.expert_map is None:
            return topk_ids
        # The CPU device captures a graph before topk_ids is computed, hence the clamp.
        return self.expert_map[topk_ids.clamp(0, len(self.expert_map) - 1)]


class PreroutedMoEOp(MoEOp):
    """Serves the models whose own code chooses the experts."""

    def run(  # type: ignore[override]
        self,
        x: Tensor,  # [tokens, hidden]
        topk_ids: Tensor,  # int32 [tokens, top_k]
        topk_weights: Tensor,  # float32 [tokens, top_k]
        shared: Tensor | None = None,  # [tokens, hidden], the shared experts' output
    ) -> Tensor:
        return self._all_experts(x, topk_ids, topk_weights, shared)


def _refuse(layer: Any, what: str) -> ValueError:
    return ValueError(f"vllm-arc does not serve mixtures with {what}, as {layer.layer_name} has.")


def _floats(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.data.to(current_device().torch_device, torch.float32)


def _routing(layer: Any, output_scale: float) -> Routing | None:
    """Returns the arguments of our router, or None if only the model's own function can route."""
    settings, expert_scales = layer.routed_experts, None
    if function := settings.custom_routing_function:
        if getattr(function, "__qualname__", "") != "Gemma4Router.routing_function":
            return None
        expert_scales = function.__self__.per_expert_scale
    if settings.scoring_func not in ("softmax", "sigmoid"):
        raise _refuse(layer, f"{settings.scoring_func} scores")
    grouped, bias = settings.use_grouped_topk, settings.e_score_correction_bias
    # vLLM's plain router has no scale.
    scale = settings.routed_scaling_factor if grouped or bias is not None else 1.0
    return Routing(
        settings.global_num_experts,
        settings.top_k,
        settings.renormalize,
        settings.scoring_func == "sigmoid",
        settings.num_expert_group if grouped else 1,
        settings.topk_group if grouped else 1,
        scale * output_scale,
        _floats(bias),
        _floats(expert_scales),
    )


def _route_by_the_model(
    settings: Any, x: Tensor, logits: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the experts' input, the chosen experts and the weights of their outputs."""
    weights, ids = settings.custom_routing_function(
        hidden_states=x, gating_output=logits, topk=settings.top_k, renormalize=settings.renormalize
    )
    if settings.apply_router_weight_on_input:  # there is then one expert for each token
        x, weights = (x * weights).to(x.dtype), torch.ones_like(weights)
    return x, ids.int().contiguous(), (weights.float() * scale).contiguous()


def _parallelize(layer: Any, op: MoEOp) -> Callable[[Tensor], Tensor]:
    """Sets `op` up for expert and data parallelism, and returns the reduction of its result."""
    op.expert_map, ranks = layer.routed_experts.expert_map, get_tp_group()
    if layer.moe_config.dp_size > 1:
        op.dp_communicator = get_dp_group().device_communicator
    if ranks.world_size == 1 or layer.moe_config.skip_final_all_reduce:
        return lambda out: out
    return tensor_model_parallel_all_reduce


def _rebind_forward(layer: Any, experts: Experts, dtype: torch.dtype) -> MoEOp:
    shared = layer.shared_experts and layer.shared_experts._layer
    gate, scale = layer.gate, layer.routed_scaling_factor
    to_latent, from_latent = layer.routed_input_transform, layer.routed_output_transform
    # To avoid overflow in fp16, DeepSeek scales the shared experts down, not the routed ones up.
    guarded = (
        layer.routed_scale_mode.name == "OUTPUT_FP16_GUARD" and shared and dtype == torch.float16
    )
    routed_scale, shared_scale = (1.0, 1 / scale) if guarded else (scale, 1.0)
    routing = _routing(layer, routed_scale)
    op = (MoEOp if routing else PreroutedMoEOp)(experts, routing, shared_scale)
    reduce = _parallelize(layer, op)

    def forward(
        hidden_states: Tensor, router_logits: Tensor, input_ids: Tensor | None = None
    ) -> Tensor:
        logits = router_logits if gate is None else gate(hidden_states)
        logits = logits[0] if isinstance(logits, tuple) else logits
        added = None if shared is None else shared(hidden_states)
        x, choice = hidden_states if to_latent is None else to_latent(hidden_states)[0], [logits]
        if routing is None:
            x, *choice = _route_by_the_model(layer.routed_experts, x, logits, routed_scale)
        if to_latent is None:
            return reduce(op(x, *choice, added))
        routed = from_latent(reduce(op(x, *choice, None)))[0]
        return routed if added is None else routed.add(reduce(added), alpha=op.shared_scale)

    Rebinding.MOE.install(layer, forward)
    return op


def _rebind_transformers_forward(layer: Any, experts: Experts) -> MoEOp:
    op = PreroutedMoEOp(experts, None)
    reduce = _parallelize(layer, op)

    def forward(
        hidden_states: Tensor, topk_ids: Tensor, topk_weights: Tensor, **_: object
    ) -> Tensor:
        return reduce(op(hidden_states, topk_ids.int(), topk_weights.float()))

    Rebinding.TRANSFORMERS_MOE.install(layer, forward)
    return op


def bind(layer: Any, dtype: torch.dtype) -> LayerBinding | None:
    if not isinstance(layer, MoERunner):
        return None
    experts = layer.routed_experts.quant_method.experts
    transforms = layer.routed_input_transform, layer.routed_output_transform
    if any(transforms) and not all(isinstance(one, LinearBase) for one in transforms):
        raise _refuse(layer, "a latent space that is more than two linear layers")
    if layer.shared_expert_gate is not None or "Zero" in type(layer.router).__name__:
        raise _refuse(layer, "a fused shared gate or zero experts")
    names, notes = (
        [
            *experts.kernel_names(),
            "sort_by_expert",
            instance_name("combine_experts", dtype),
        ],
        [],
    )
    if experts.ungated:
        names.append(instance_name("relu_squared", dtype))
    if type(layer).forward is MoERunner.forward:
        op = _rebind_forward(layer, experts, dtype)
    elif type(layer).__name__ == "TransformersMoERunner":
        op = _rebind_transformers_forward(layer, experts)
    else:
        raise _refuse(layer, f"a {type(layer).__name__}")
    if op.routing:
        names.append(op.routing.kernel_name(dtype))
    else:
        notes.append("routing on torch's own operations")
    if op.expert_map is not None or op.dp_communicator is not None:
        notes.append("sharing among ranks on torch's own operations")
    op.adapters = getattr(layer, "adapters", None)  # from an ExpertsWithLoRA around the layer
    if op.adapters:
        names += expert_adapters.kernel_names(dtype)
    scratch = 0
    if isinstance(experts.records, OffloadedExperts):
        scratch = experts.records.max_spare_bytes
        names += ["admit_experts", "fetch_experts"]
        notes.append(
            f"in host memory, with {len(experts.records.slots)} of {experts.count} resident"
        )
    read = layer.routed_experts.top_k * experts.record_bytes
    what = f"{experts.label} experts" + " with LoRA" * bool(op.adapters)
    return LayerBinding(what, names, "; ".join(notes), op, read, scratch, repacked=True)
