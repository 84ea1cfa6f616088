"""Works out what `vllm-arc fit` reports, for the current device."""

import argparse
import functools
import shlex
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from vllm import AsyncEngineArgs
from vllm.config import ModelConfig, VllmConfig
from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from vllm_arc.cli.arguments import plain_errors
from vllm_arc.cli.fit import family
from vllm_arc.cli.fit.source import Source, find
from vllm_arc.config import sizing
from vllm_arc.config.memory_footprint import Footprint
from vllm_arc.config.ways_to_fit import CACHE_4_BIT, CACHE_8_BIT, GIB, Choice, Search, Way
from vllm_arc.device import current_device


@functools.cache
def serve_parser() -> FlexibleArgumentParser:
    return make_arg_parser(
        FlexibleArgumentParser(prog="vllm-arc fit MODEL --", usage=argparse.SUPPRESS)
    )


def configure(model: str, options: Sequence[str]) -> VllmConfig:
    """Returns the config of `vllm serve` with these arguments, or raises what that would.

    The model may be a config alone, so the tokenizer is left out, and with it the reasoning parser.
    """
    arguments = serve_parser().parse_args(list(options))
    arguments.model, arguments.skip_tokenizer_init, arguments.reasoning_parser = model, True, ""
    with plain_errors():
        validate_parsed_serve_args(arguments)
        settings = AsyncEngineArgs.from_cli_args(arguments)
        return settings.create_engine_config(UsageContext.OPENAI_API_SERVER)


def check_start(model: str, options: Sequence[str]) -> VllmConfig:
    """Runs the checks of a start on the current device, up to the loading of the weights."""
    config, device = configure(model, options), current_device()
    sizing.check_fit(config, device.card.name, device.total_memory(), device.free_memory())
    return config


def _is_chat(model: ModelConfig) -> bool:
    return model.runner_type == "generate" and not model.is_encoder_decoder


def _speed(needs: Footprint, config: VllmConfig, context: int) -> int | None:
    """Returns the tokens a second at which one request's steps would use all of the bandwidth."""
    bandwidth, model = current_device().card.bandwidth, config.model_config
    # Offloaded weights cross PCIe instead, except for the embedding table.
    is_offloaded = needs.host_bytes or needs.host_weight_bytes > 2 * needs.unread
    if not bandwidth or is_offloaded or not _is_chat(model):
        return None
    stages = config.parallel_config.pipeline_parallel_size
    return round(bandwidth * 1e9 / stages / (needs.step_bytes + needs.kv_bytes(context)))


def _formats(search: Search) -> list[dict[str, Any]]:
    config, rows = search.config, []
    for scheme in (None, *search.schemes()):
        choice = Choice(scheme, cards=search.cards)
        if needs := search.needs(choice):
            contexts = {
                cache or config.cache_config.cache_dtype: search.longest(
                    replace(choice, cache=cache)
                )
                for cache in (None, *search.caches())
            }
            row = {
                "weights": scheme or config.model_config.quantization or "16-bit",
                "weight_gib": round(needs.weight_bytes / GIB, 1),
                "tokens_per_second": _speed(needs, choice.applied_to(config), 1),
                "longest_context": contexts,
            }
            rows.append(row)
    return rows


class _Planner:
    """Turns the ways to fit one model into whole commands."""

    def __init__(self, source: Source, options: Sequence[str], cards: int | None) -> None:
        self._source, self._options, self._cards = source, list(options), cards
        self.given = serve_parser().parse_args(self._options)
        self.search = self._search()

    def _search(self, *flags: str) -> Search:
        """Returns a search up to the model's own length, or up to the one in the options."""
        length = [] if self.given.max_model_len else ["--max-model-len", "-1"]
        config = configure(self._source.readable, [*self._options, *flags, *length])
        device = current_device()
        memory = sizing.usable_memory(config, device.total_memory(), device.free_memory())
        return Search(config, memory, self._cards, keeps_options=True)

    def with_drafter(self, way: Way) -> tuple[Search, Way, str]:
        """Adds the family's drafter if the context fits with it. Otherwise the text says so."""
        flags = family.drafter_flags(self.search.config.model_config, self._source)
        if flags and not self.search.config.speculative_config:
            try:
                search = self._search(*flags)
            except ValueError as error:
                return self.search, way, f"The drafter is left out: {str(error).splitlines()[0]}"
            cache = way.choice.cache or next(iter({CACHE_8_BIT} & {*search.caches()}), None)
            for choice in (way.choice, replace(way.choice, cache=cache)):
                if search.longest(choice) >= way.context:
                    drafting = search.way(choice, way.context)
                    return search, replace(drafting, flags=drafting.flags + flags), ""
            return self.search, way, "The drafter is left out, since it does not fit as well."
        return self.search, way, ""

    def command(self, way: Way) -> str:
        """Returns the whole command, which has passed the checks of a start."""
        flags, model = list(way.flags), self.search.config.model_config
        if _is_chat(model) and not (self.given.tool_call_parser or self.given.reasoning_parser):
            flags += family.parser_flags(model, self._source)
        flags += [] if self.given.host else ["--host", "127.0.0.1"]
        check_start(self._source.readable, [*self._options, *flags])
        return shlex.join(["vllm", "serve", self._source.name, *self._options, *flags])


def _with_automatic_length(search: Search, way: Way) -> Way:
    """Leaves the length to the engine, which takes all that fits, if that is at least as much."""
    needs, model = search.needs(way.choice), search.config.model_config
    if not needs or needs.host_weight_bytes or search.config.cache_config.kv_cache_memory_bytes:
        return way
    if model.runner_type != "generate" and way.context < model.max_model_len:
        return way  # only a generating model's length follows the memory
    images = sizing.FULL_IMAGE_BYTES // 2 * model.supports_multimodal_inputs
    if (longest := needs.longest_within(search.memory - images, model.max_model_len)) < way.context:
        return way
    at = way.flags.index("--max-model-len")
    return replace(way, context=longest, flags=way.flags[:at] + way.flags[at + 2 :])


def plan(
    model: str, options: Sequence[str], cards: int | None, context: int | None
) -> dict[str, Any]:
    """Returns the report, with the fields that docs/manual/commands.md lists."""
    given = serve_parser().parse_args(list(options))
    asked = context or (given.max_model_len if given.max_model_len != -1 else None)
    with tempfile.TemporaryDirectory() as scratch:
        source = find(model, given.revision, Path(scratch))
        try:
            return _report(source, _Planner(source, options, cards), asked)
        except ValueError as error:
            raise ValueError(str(error).replace(source.readable, model)) from error


def _report(source: Source, planner: _Planner, asked: int | None) -> dict[str, Any]:
    search, card = planner.search, current_device().card
    model = search.config.model_config
    if (stored := search.needs(Choice())) is None:
        raise ValueError(f"The size of a {model.architecture} cannot be told from its config.")
    if asked and asked > model.max_model_len:
        raise ValueError(
            f"A context of {asked:,} tokens is more than the model's {model.max_model_len:,}."
        )
    report: dict[str, Any] = {
        "model": source.name,
        "card": card.name,
        "cards": search.cards or search.config.parallel_config.world_size,
        "usable_gib": round(search.memory / GIB, 1),
        "asked_context": asked,
        "formats": _formats(search),
        "fits": False,
        **dict.fromkeys(("command", "context", "tokens_per_second", "tokens_per_second_when_full")),
        "notes": [stored.note] * bool(stored.note),
    }
    ways = search.ways(asked)
    best, others = next(ways, None), list(ways)
    if best:
        used, best, why_not = planner.with_drafter(best)
        best = best if asked else _with_automatic_length(used, best)
        needs, config = search.needs(best.choice), best.choice.applied_to(search.config)
        assert needs
        report |= {
            "fits": best.context >= (asked or 0),
            "command": planner.command(best),
            "context": best.context,
            "tokens_per_second": _speed(needs, config, 1),
            "tokens_per_second_when_full": _speed(needs, config, best.context),
        }
        report["notes"] += filter(None, [best.remark and f"Note: {best.remark}.", why_not])
    # Another card is worth naming where one has cost context, speed or images.
    is_tight = not (best and report["fits"]) or best.remark or best.choice.cache == CACHE_4_BIT
    doubled = search.with_twice_the_cards(asked) if is_tight else None
    report["alternatives"] = [
        {"context": way.context, "remark": way.remark, "command": planner.command(way)}
        for way in (*(others if is_tight else ()), doubled)
        if way
    ]
    return report
