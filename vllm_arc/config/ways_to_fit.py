"""Searches for the options with which a model fits a card.

The start-up check's advice and `vllm-arc fit` both come from here. Each candidate is applied to a
copy of the engine's config, so its size and any refusal are those that a start would find.
"""

import copy
import json
import math
import shlex
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace

from vllm.config import VllmConfig

from vllm_arc.config import unsupported
from vllm_arc.config.memory_footprint import SCHEME_BITS, Footprint, footprint
from vllm_arc.device import current_device, host_memory

GIB = 1 << 30
USEFUL_LENGTH = 2048  # no shorter context is chosen or suggested
# If no context is asked for, the first is worth four bits, and the second the harsher savings.
_GOOD_LENGTH, _FAIR_LENGTH = 32768, 8192
# Of the cache formats of each size, these lose the least accuracy (docs/manual/kv-cache.md).
CACHE_8_BIT, CACHE_4_BIT = "int8_per_token_head", "turboquant_4bit_nc"


@dataclass(frozen=True)
class Choice:
    """Changes to an engine's options. The defaults change nothing."""

    weights: str | None = None  # --quantization
    cache: str | None = None  # --kv-cache-dtype
    text_only: bool = False
    small_head: bool = False
    cards: int | None = None
    resident_experts: int | None = None
    offload_gib: int = 0

    def _additional(self, config: VllmConfig) -> dict[str, object]:
        """Returns the whole --additional-config, or nothing if this choice adds no key."""
        added: dict[str, object] = {"quantize_lm_head": True} if self.small_head else {}
        if self.resident_experts:
            added |= {"offload_expert_layers": "all", "resident_experts": self.resident_experts}
        return added and {**config.additional_config, **added}

    def _parallel_sizes(self, config: VllmConfig) -> dict[str, int]:
        """Splits each layer over the cards if its heads divide, and otherwise the layers."""
        if not (cards := self.cards):
            return {}
        model, parallel = config.model_config, config.parallel_config
        kv_heads = model.get_total_num_kv_heads()
        counts = (
            model.model_arch_config.total_num_attention_heads,
            getattr(model.hf_text_config, "linear_num_key_heads", 0),
            max(kv_heads, cards) if cards % kv_heads == 0 else kv_heads,
        )
        tensor = 1 if any(count % cards for count in counts) else cards
        sizes = {"tensor_parallel_size": tensor, "pipeline_parallel_size": cards // tensor}
        return {name: size for name, size in sizes.items() if size != getattr(parallel, name)}

    def flags(self, config: VllmConfig) -> list[str]:
        """Returns the arguments to add to those that gave `config`."""
        sizes, additional = self._parallel_sizes(config), self._additional(config)
        values = {
            **{f"--{name.replace('_', '-')}": size for name, size in sizes.items()},
            "--quantization": self.weights,
            "--kv-cache-dtype": self.cache,
            "--cpu-offload-gb": self.offload_gib,
            "--additional-config": additional and json.dumps(additional),
        }
        flags = [str(word) for pair in values.items() if pair[1] for word in pair]
        return flags + ["--language-model-only"] * self.text_only

    def applied_to(self, original: VllmConfig) -> VllmConfig:
        """Returns a shallow copy with these changes, which serves only to size and to check."""
        config = copy.copy(original)
        for part in ("model_config", "cache_config", "parallel_config", "offload_config"):
            setattr(config, part, copy.copy(getattr(original, part)))
        model, cache = config.model_config, config.cache_config
        model.quantization = self.weights or model.quantization
        cache.cache_dtype = self.cache or cache.cache_dtype
        if self.cache == CACHE_4_BIT and not model.is_hybrid:
            layers = [str(layer) for layer in range(model.hf_text_config.num_hidden_layers)]
            kept = *cache.kv_cache_dtype_skip_layers, *layers[:2], *layers[-2:]
            cache.kv_cache_dtype_skip_layers = list(kept)  # as vLLM does for TurboQuant
        if self.text_only:
            model.multimodal_config = copy.copy(model.multimodal_config)
            model.multimodal_config.language_model_only = True
        if self.offload_gib:
            moved = {"cpu_offload_gb": self.offload_gib, "cpu_offload_params": set()}
            config.offload_config.uva = replace(config.offload_config.uva, **moved)
        vars(config.parallel_config).update(self._parallel_sizes(original))
        config.additional_config = self._additional(original) or original.additional_config
        return config


@dataclass(frozen=True)
class Way:
    """A choice, with the context that it is to serve."""

    choice: Choice
    context: int
    flags: list[str]
    remark: str  # what it costs, where its flags do not show that

    def __str__(self) -> str:
        return shlex.join(self.flags) + f"  # {self.remark}" * bool(self.remark)


@dataclass(frozen=True)
class Search:
    """Finds ways to serve the model of `config` in `memory` bytes of each card."""

    config: VllmConfig
    memory: float
    cards: int | None = None  # if not as many as in `config`
    keeps_options: bool = False  # whether the formats and the cache's size stay, if they are set

    def needs(self, choice: Choice) -> Footprint | None:
        """Returns one card's footprint, or None if the choice would be refused."""
        config = choice.applied_to(self.config)
        try:
            unsupported.refuse_unsupported(config)
        except ValueError:
            return None
        return footprint(config)

    def longest(self, choice: Choice) -> int:
        """Returns the longest context with `choice`, or 0 if there is none."""
        if (needs := self.needs(choice)) is None:
            return 0
        if not current_device().is_integrated:
            needs = needs.with_embedding_on_host()  # the engine does so when it has to
        memory = self.memory
        if self.keeps_options and (size := self.config.cache_config.kv_cache_memory_bytes):
            with_cache = needs.bytes_to_serve(0) + size
            memory = with_cache if with_cache <= memory else 0
        return needs.longest_within(memory, self.config.model_config.max_model_len)

    def schemes(self) -> list[str]:
        """Returns the load-time schemes that would make the weights smaller, the largest first."""
        model = self.config.model_config
        is_stored = getattr(model.hf_config, "quantization_config", None)
        if is_stored or (model.quantization and self.keeps_options):
            return []
        bits = SCHEME_BITS.get(model.quantization, 0) if model.quantization else 16
        return [name for name, own in SCHEME_BITS.items() if own < bits]

    def caches(self) -> list[str]:
        """Returns the served cache formats that would make the cache smaller, the largest first."""
        given = self.config.cache_config.cache_dtype
        if given.startswith("turboquant") or (given != "auto" and self.keeps_options):
            return []
        names = (CACHE_8_BIT, "fp8", CACHE_4_BIT) if given == "auto" else (CACHE_4_BIT,)
        needs = {name: self.needs(Choice(cache=name)) for name in names}
        return [name for name, own in needs.items() if own and own.caches]

    def _ladder(self) -> tuple[list[Choice], list[Choice]]:
        """Returns ever smaller choices: the mild ones, and then those that give more away."""
        schemes, caches = self.schemes(), self.caches()
        mild = [Choice(cards=self.cards)]
        integers: list[str | None] = [name for name in schemes if name != "fp8"]
        for scheme in integers or [None]:
            mild.append(Choice(scheme, cards=self.cards))
            if CACHE_8_BIT in caches:
                mild.append(replace(mild[-1], cache=CACHE_8_BIT))
        harsh = [mild[-1]]
        if self.config.model_config.supports_multimodal_inputs:
            harsh.append(replace(harsh[-1], text_only=True))
        if CACHE_4_BIT in caches:
            harsh.append(replace(harsh[-1], cache=CACHE_4_BIT))
        if (needs := self.needs(harsh[-1])) and needs.head:
            harsh.append(replace(harsh[-1], small_head=True))
        return mild, harsh

    def way(self, choice: Choice, context: int) -> Way:
        needs, config = self.needs(choice), self.config
        assert needs
        remarks = ["text only"] * choice.text_only
        if choice.resident_experts or choice.offload_gib:
            pace = "much slower" if choice.offload_gib else "slower"
            remarks.append(f"{pace}, and takes {math.ceil(self._ram(needs) / GIB)} GiB of RAM")
        flags = choice.flags(config)
        if context != config.model_config.original_max_model_len:
            flags += ["--max-model-len", str(context)]
        return Way(choice, context, flags, "; ".join(remarks))

    def _ram(self, needs: Footprint) -> int:
        """Returns the most host memory that all cards' offloaded weights take."""
        cards = self.cards or self.config.parallel_config.world_size
        return (needs.host_bytes + needs.with_embedding_on_host().host_weight_bytes) * cards

    def _first(self, choices: list[Choice], context: int, is_exact: bool) -> Way | None:
        """Returns the first choice that holds `context`. Unless `is_exact`, it gets all that it
        holds, up to a good length."""
        for choice in choices:
            if (longest := self.longest(choice)) >= context:
                return self.way(choice, context if is_exact else min(longest, _GOOD_LENGTH))
        return None

    def _offloading(self, choices: list[Choice], context: int) -> Way | None:
        """`choices` offload ever more. Returns the first that holds `context`, if the RAM does."""
        index = bisect_left(choices, True, key=lambda choice: self.longest(choice) >= context)
        if index == len(choices) or current_device().is_integrated:
            return None
        needs = self.needs(choices[index])
        has_ram = needs and self._ram(needs) <= host_memory.available()
        return self.way(choices[index], context) if has_ram else None

    def ways(self, asked: int | None, offload: bool = True) -> Iterator[Way]:
        """Yields the ways to fit, the best first. Those that keep the context that is `asked` for
        come before any that shortens it."""
        mild, harsh = self._ladder()
        if (needs := self.needs(mild[-1])) is None:
            return
        counts = range(needs.expert_count - 1, needs.top_k - 1, -1) if offload else ()
        sizes = range(1, needs.weight_bytes // GIB + 1) if offload else ()
        experts = [replace(mild[-1], resident_experts=count) for count in counts if count > 0]
        weights = [replace(mild[-1], offload_gib=gib) for gib in sizes]
        most = self.config.model_config.max_model_len
        good, fair, useful = (min(n, most) for n in (_GOOD_LENGTH, _FAIR_LENGTH, USEFUL_LENGTH))
        if asked:
            kept = self._first(mild + harsh, asked, True)
            kept = kept or self._offloading(experts, asked) or self._offloading(weights, asked)
            yield from filter(None, [kept])
            # As the options are, or else with the savings that are mild, or else with all.
            for choice in (mild[0], mild[-1], harsh[-1]):
                if useful <= (longest := self.longest(choice)):
                    yield from [self.way(choice, longest)] * (longest < asked)
                    return
        else:
            best = self._first(mild, good, False) or self._first(harsh, fair, False)
            best = best or self._offloading(experts, good) or self._first(harsh, useful, False)
            yield from filter(None, [best or self._offloading(weights, fair)])

    def with_twice_the_cards(self, asked: int | None) -> Way | None:
        """Returns the way to keep the context on twice as many cards, without offload."""
        cards = 2 * (self.cards or self.config.parallel_config.world_size)
        way = next(replace(self, cards=cards).ways(asked, offload=False), None)
        if way is None or way.context < (asked or 0) or current_device().is_integrated:
            return None
        where = "with a second card" if cards == 2 else f"with {cards} cards"
        return replace(way, remark="; ".join(filter(None, [where, way.remark])))
