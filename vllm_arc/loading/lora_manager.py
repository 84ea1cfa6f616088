"""vLLM's LoRA manager, extended to refuse an adapter that would give wrong answers."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

from vllm.distributed import get_pp_group
from vllm.logger import init_logger
from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.utils import get_adapter_absolute_path
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager
from vllm.model_executor.layers.linear import LinearBase

from vllm_arc.loading import expert_adapters
from vllm_arc.loading.expert_lora import ExpertsWithLoRA

logger = init_logger(f"vllm.{__name__}")


class CheckingLoRAManager(LRUCacheWorkerLoRAManager):
    """Checks each adapter's weights, and keeps a failed load from stopping the engine."""

    failed: frozenset[int] = frozenset()  # the ids of this step's adapters that did not load

    def set_active_adapters(self, requests: set[Any], mapping: Any | None) -> None:
        """Activates this step's adapters, and lists in `failed` those that do not load.

        An adapter that has left the cache is read again here, and its file may have changed. Its
        requests then take this step without it, and the runner fails them.
        """
        self.failed = frozenset()
        for request in filter(None, requests):
            try:
                self.add_adapter(request)
            except Exception as error:  # a file can be wrong in any way
                logger.error("The adapter %s cannot be loaded: %s", request.lora_name, error)
                self.failed |= {request.lora_int_id}
        if mapping is None:
            return
        if self.failed:
            rows = {
                field: tuple(0 if one in self.failed else one for one in getattr(mapping, field))
                for field in ("index_mapping", "prompt_mapping")
            }
            mapping = replace(mapping, **rows)
        self._adapter_manager.set_adapter_mapping(mapping)

    def _expert_layers(self) -> dict[str, ExpertsWithLoRA]:
        modules = self._adapter_manager.modules
        return {name: one for name, one in modules.items() if isinstance(one, ExpertsWithLoRA)}

    def accept_every_expert_layout(self) -> None:
        """Lifts vLLM's limit to one layout for each model, and keeps it from joining experts."""
        manager = self._adapter_manager
        for name, layer in self._expert_layers().items():
            leaf, manager.packed_modules[name] = name.rpartition(".")[2], []
            manager.packed_modules_mapping[leaf] = [
                leaf + s for s in expert_adapters.suffixes(layer)
            ]

    def _join_experts(self, adapter: Any, lora_request: Any) -> Iterator[str]:
        """Leaves one entry in the adapter for each MoE layer, and yields reasons to refuse it."""
        manager = self._adapter_manager

        @cache
        def settings() -> dict[str, Any]:
            directory = Path(get_adapter_absolute_path(lora_request.lora_path))
            return json.loads((directory / "adapter_config.json").read_text())

        def take(name: str, suffix: str) -> Any:
            weights = manager._get_lora_layer_weights(adapter, name + suffix)
            manager._pop_lora_weights(adapter, [name + suffix])
            return weights

        def scaling(name: str, parameter: str) -> float | None:
            targets = settings().get("target_parameters") or [parameter]
            if parameter not in {target.rpartition(".")[2] for target in targets}:
                return None
            return PEFTHelper.from_dict(settings()).get_rank_and_scaling(f"{name}.{parameter}")[1]

        for name, layer in self._expert_layers().items():
            try:
                joined = expert_adapters.read(layer, partial(take, name), partial(scaling, name))
            except ValueError as error:
                yield f"its {name}{error}"
            else:
                adapter.loras |= {name: joined} if joined else {}
        # vLLM would pass over weights that no layer takes.
        if get_pp_group().world_size == 1 and self.lora_config.target_modules is None:
            names = chain(manager.modules, *manager.packed_modules.values())
            taken = {id(manager._get_lora_layer_weights(adapter, name)) for name in names}
            for name, weights in adapter.loras.items():
                if "expert" in name and id(weights) not in taken:
                    yield f"this model has no {name}. Serve the base model that it was trained on."

    def _load_adapter(self, lora_request: Any) -> Any:
        adapter = super()._load_adapter(lora_request)
        for problem in chain(self._problems(adapter), self._join_experts(adapter, lora_request)):
            raise ValueError(
                f"vllm-arc cannot load the adapter {lora_request.lora_name}: {problem}"
            )
        return adapter

    def add_adapter(self, lora_request: Any) -> bool:
        was_loaded = lora_request.lora_int_id in self.list_adapters()
        try:
            return super().add_adapter(lora_request)
        except Exception:
            if not was_loaded:  # vLLM would keep an adapter whose activation has failed
                self.remove_adapter(lora_request.lora_int_id)
            raise

    def _shapes(self) -> Iterator[tuple[str, int | None, int]]:
        """Yields the name, output size and input size of each linear layer that can have LoRA.

        The output size is None where this rank does not know all of it.
        """
        manager = self._adapter_manager
        for name, module in manager.modules.items():
            if not isinstance(layer := getattr(module, "base_layer", None), LinearBase):
                continue
            parts, sizes = manager.packed_modules.get(name, [name]), layer.output_partition_sizes
            known = layer.tp_size == 1 and len(parts) == len(sizes)
            for index, part in enumerate(parts):
                yield part, sizes[index] if known else None, layer.input_size

    def _problems(self, adapter: Any) -> Iterator[str]:
        """Yields each reason to refuse the adapter, as the end of a sentence."""
        if not adapter.loras:
            yield "it has no weights."
        for name, weights in adapter.loras.items():
            a, b = weights.lora_a, weights.lora_b
            if a is None or b is None:
                yield f"{name} lacks its lora_{'A' if a is None else 'B'}. Download it again."
            if not (a.isfinite().all() and (b * weights.scaling).isfinite().all()):
                yield (
                    f"its weights for {name} are not all finite in {a.dtype}. If they are in the "
                    "file, use --dtype bfloat16."
                )
        # vLLM would copy a smaller matrix into a corner of the slot.
        for name, outputs, inputs in self._shapes():
            if weights := adapter.loras.get(name):
                (rank, k), (n, inner) = weights.lora_a.shape, weights.lora_b.shape
                if (k, n, inner) != (inputs, outputs or n, rank):
                    yield (
                        f"its {name} is [{n}, {inner}] x [{rank}, {k}], which does not fit this "
                        "model. Serve the base model that it was trained on."
                    )
