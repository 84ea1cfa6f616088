"""vLLM's worker on our device: start-up, the self-test gate, KV cache sizing and deadlines."""

import gc
import weakref
from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import destroy_model_parallel
from vllm.logger import init_logger
from vllm.utils.gc_utils import freeze_gc_heap
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.worker.gpu.warmup import warmup_kernels
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes

from vllm_arc import envs
from vllm_arc.config import modalities, recurrent, sizing
from vllm_arc.device import DeviceError, current_device, timing, watchdog
from vllm_arc.ops.arrivals import arrival_counters
from vllm_arc.parallel import affinity, communicator, pipeline, rendezvous
from vllm_arc.parallel.link_check import Workload
from vllm_arc.patches import on_demand
from vllm_arc.selftest import startup_gate
from vllm_arc.utils.progress import waiting
from vllm_arc.worker import tower_trial
from vllm_arc.worker.card_readings import CardReadings
from vllm_arc.worker.graphs import step_graphs
from vllm_arc.worker.model_runner import ArcModelRunner
from vllm_arc.worker.required_kernels import required_kernels
from vllm_arc.worker.sleep import WEIGHTS, Sleep
from vllm_arc.worker.tuned_plans import TunedPlans

logger = init_logger(f"vllm.{__name__}")


# The workers of this process. They share vLLM's process groups, which must outlive them all.
_running: "weakref.WeakSet[ArcWorker]" = weakref.WeakSet()
_starting: "weakref.WeakSet[ArcWorker]" = weakref.WeakSet()  # at most one


def _any_running() -> bool:
    return bool(_running or _starting)


class _OutputWithDeadline(AsyncModelRunnerOutput):
    """Puts the wait for a step's output under the watchdog.

    A step is only queued when its call returns, so a hung device shows here.
    """

    def __init__(self, output: AsyncModelRunnerOutput) -> None:
        self._output = output

    def get_output(self) -> Any:
        with watchdog.deadline("a step"):
            output = self._output.get_output()
        communicator.raise_if_failed()
        return output

    def get_kv_connector_output(self) -> Any:
        return self._output.get_kv_connector_output()


def _watched(output: Any) -> Any:
    """Returns a step's output, but never one that a failed collective has spoilt."""
    communicator.raise_if_failed()
    return _OutputWithDeadline(output) if isinstance(output, AsyncModelRunnerOutput) else output


class ArcWorker(Worker):
    """vLLM's GPU worker, with every wait for the device under the watchdog."""

    _unserved_modalities: tuple[str, ...] = ()

    def _validate_triton(self) -> None:
        """Skips vLLM's check, since no Triton kernel is launched."""

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[None]:
        return nullcontext()

    def _make_model_runner(self) -> ArcModelRunner:
        return ArcModelRunner(self.vllm_config, self.device)

    def init_device(self) -> None:
        """Selects the card, checks that the model fits, runs the self-test and joins the ranks."""
        device = current_device()
        device.select(affinity.own_index(self.parallel_config, self.local_rank))
        self._rendezvous_store = rendezvous.await_workers(
            self.parallel_config, self.rank, self.distributed_init_method
        )
        self.device = device.torch_device
        if not _running:
            destroy_model_parallel()  # an earlier start that failed may have left its groups
        _starting.clear()
        _starting.add(self)
        on_demand.keep_process_groups_while(_any_running)
        # A user who sizes the cache knows better than our guess at what other programs hold.
        free = (
            device.max_free_memory()
            if self.cache_config.kv_cache_memory_bytes
            else device.free_memory()
        )
        sizing.check_fit(self.vllm_config, device.card.name, device.total_memory(), free)
        if envs.graphs() != "auto":
            device.graphs_to_try()  # refuses a kind that the card lacks
        device.limit_memory()
        if envs.selftest():
            model = self.model_config
            startup_gate.admit(
                model.dtype,
                model.get_head_size(),
                model.is_moe,
                recurrent.kind(model) == "gdn",
                self.cache_config.cache_dtype,
                quantized=model.quantization is not None,
                mamba=recurrent.kind(model) == "mamba",
            )
            device = current_device()  # a failed self-test may have changed to the generic kernels
        logger.info(
            "vllm-arc runs on %s, with the %s kernels", device.card.name, device.manifest.target
        )
        with watchdog.deadline("joining the other ranks", watchdog.START_UP_STEPS):
            init_worker_distributed_environment(
                self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
            )
        dtype, tokens = self.model_config.dtype, self.scheduler_config.max_num_batched_tokens
        activations = tokens * self.model_config.get_hidden_size() * dtype.itemsize
        communicator.connect_groups(Workload(dtype, activations))
        if self.parallel_config.pipeline_parallel_size > 1:
            self._pp_transport = pipeline.Activations()
        set_random_seed(self.model_config.seed)
        self._init_workspace_and_model_runner()

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        """Loads the model and builds its kernels.

        If one of them fails its self-test, the device changes to the generic kernels and the model
        is loaded again. It is also loaded again, without its towers, if none of those can run.
        """
        threads = torch.get_num_threads()
        while True:
            super().load_model(load_dummy_weights=load_dummy_weights)
            # vLLM has limited torch to one thread, but on the CPU device torch does real work.
            if not current_device().is_gpu:
                torch.set_num_threads(threads)
            if envs.selftest() and not self._kernels_pass():
                logger.warning(
                    "The model is loaded again, to pack its weights for the new kernels."
                )
            elif self._keeps_its_towers():
                break
            self._recreate_model_runner()
        self._sleep = Sleep(self.model_runner)
        arrival_counters(current_device())  # before the memory is measured, and outside any graph
        current_device().limit_memory()
        with set_current_vllm_config(self.vllm_config):
            self.model_runner.prepare_kernels()

    def _kernels_pass(self) -> bool:
        """Returns whether the model's kernels pass their self-test on every rank.

        The ranks must agree, because making a new runner is a collective operation.
        """
        names = required_kernels(self.model_runner.kernel_report, self.vllm_config)
        with set_current_vllm_config(self.vllm_config):
            passed = startup_gate.admit_kernels(
                names, self.model_config.dtype, self.cache_config.cache_dtype
            )
        return not communicator.first_problem(None if passed else "a kernel failed")

    def _keeps_its_towers(self) -> bool:
        """Switches off the modalities that cannot run, and returns False if that leaves none."""
        with (
            set_current_vllm_config(self.vllm_config),
            watchdog.deadline("its first image", watchdog.START_UP_STEPS),
        ):
            failed = list(tower_trial.unserved_modalities(self.model_runner))
        for modality in failed:
            modalities.switch_off(self.model_config, modality)
        self._unserved_modalities += tuple(failed)
        return not failed or self.model_config.supports_multimodal_inputs

    def unserved_modalities(self) -> tuple[str, ...]:
        """Tells the engine core which modalities have been switched off."""
        return self._unserved_modalities

    def _recreate_model_runner(self) -> None:
        self.model_runner.shutdown()
        del self.model_runner
        gc.collect()
        with set_current_vllm_config(self.vllm_config):
            self._init_workspace_and_model_runner()

    @torch.inference_mode()
    def determine_available_memory(self) -> int:
        """Returns the KV cache's bytes: those the user set, or those a profile run leaves free."""
        if chosen := self.cache_config.kv_cache_memory_bytes:
            return chosen
        device = current_device()
        with (
            set_current_vllm_config(self.vllm_config),
            waiting("Sizing the KV cache"),
            watchdog.deadline("its largest step", watchdog.START_UP_STEPS),
        ):
            layers = self.get_kv_cache_layer_configs().values()
            budget = device.kv_cache_budget(
                self.cache_config.resolved_gpu_memory_utilization,
                sum(layer.max_memory_usage_bytes(self.vllm_config) for layer in layers),
                self.model_runner.profile_run,
            )
        if device.is_gpu:
            scratch = self.model_runner.kernel_report.scratch_bytes
            budget -= step_graphs.memory_estimate(self.vllm_config, scratch)
        if device.largest_allocation and layers:
            # Each allocation has a size limit. Layers of different kinds share allocations, so
            # there are as many allocations as there are layers of the rarest kind.
            allocations = min(Counter(layer.manager_config for layer in layers).values())
            interleaved = not self.cache_config.get_resolved_kv_cache_layout().is_layer_compact
            budget = min(budget, device.largest_allocation * (1 if interleaved else allocations))
        logger.info("Available KV cache memory: %.2f GiB", budget / 2**30)
        return budget

    def compile_or_warm_up_model(self) -> CompilationTimes:
        """Settles the plans, captures the graphs, and runs warm-up steps on a GPU."""
        kernels = required_kernels(self.model_runner.kernel_report, self.vllm_config)
        self.tuned_plans = TunedPlans(self.model_runner, kernels)
        self.tuned_plans.prepare()
        with watchdog.deadline("its warm-up", watchdog.START_UP_STEPS):
            self.model_runner.capture_graphs()
            # These are real steps through the scheduler's interface, so the first request finds the
            # runner's and the sampler's kernels built. vLLM's own warm-up would launch Triton.
            if current_device().is_gpu:
                with waiting("Warming up"):
                    warmup_kernels(self.model_runner, super().execute_model, super().sample_tokens)
        current_device().limit_memory()  # the driver now holds more memory of its own
        set_random_seed(self.model_config.seed)
        self._readings = CardReadings(self.parallel_config.data_parallel_index, self.rank)
        freeze_gc_heap()
        _running.add(self)
        return CompilationTimes(language_model=self.model_runner.fusion_report.seconds, encoder=0.0)

    def tuning_results(self) -> dict[str, Any]:
        """Returns what `vllm-arc tune` prints of this rank."""
        return self.tuned_plans.results()

    def peak_memory(self) -> int:
        """Returns the most bytes that this rank has held, for `vllm-arc bench`."""
        return current_device().peak_memory()

    def bandwidth_facts(self) -> dict[str, Any]:
        """Returns what `vllm-arc bench` needs to tell this rank's share of its bandwidth."""
        card = current_device().card
        return {
            "card": card.name,
            "bandwidth": card.bandwidth or timing.copy_bandwidth(),
            "is_rated": bool(card.bandwidth),
            "weight_bytes": self.model_runner.kernel_report.weight_bytes,
        }

    def execute_model(self, scheduler_output: Any) -> Any:
        with watchdog.deadline("a step"):
            output = super().execute_model(scheduler_output)
        return _watched(output)

    def execute_dummy_batch(self, *args: Any, **kwargs: Any) -> Any:
        with watchdog.deadline("a step for the other ranks' sake"):
            return super().execute_dummy_batch(*args, **kwargs)

    def sample_tokens(self, grammar_output: Any) -> Any:
        with watchdog.deadline("a step"):
            output = super().sample_tokens(grammar_output)
        return _watched(output)

    def card_readings(self) -> dict[str, Any]:
        return self._readings.read(is_asleep=bool(self._sleep.parked))

    def sleep(self, level: int = 1) -> str | None:
        """Returns why it failed, as wake_up() does. patches/sleep.py raises that."""
        others = [worker.model_runner for worker in _running if worker is not self]
        return self._sleep.fall_asleep(level, others)

    def wake_up(self, tags: list[str] | None = None) -> str | None:
        with set_current_vllm_config(self.vllm_config):
            return self._sleep.wake(tags)

    def discard(self, tags: tuple[str, ...]) -> None:
        self._sleep.drop_kv_cache()  # vLLM discards nothing else

    def _refuse_if_asleep(self, what: str) -> None:
        if WEIGHTS in self._sleep.parked:
            raise DeviceError(f"The engine is asleep. Wake it up before {what}.")

    def compute_weight_checksums(self) -> dict[str, str]:
        self._refuse_if_asleep("compute_weight_checksums")
        return super().compute_weight_checksums()

    def _refuse_if_repacked(self, what: str) -> None:
        """Refuses `what` if layers keep packed weights outside the parameters that vLLM saves."""
        self._refuse_if_asleep(what)
        if kinds := self.model_runner.kernel_report.repacked:
            raise ValueError(
                f"vllm-arc does not serve {what} for this model, because it has repacked its "
                f"{', '.join(kinds)} layers for the card. Start an engine from the checkpoint."
            )

    def save_sharded_state(self, *args: Any, **kwargs: Any) -> None:
        self._refuse_if_repacked("save_sharded_state")
        super().save_sharded_state(*args, **kwargs)

    def save_tensorized_model(self, *args: Any, **kwargs: Any) -> None:
        self._refuse_if_repacked("save_tensorized_model")
        super().save_tensorized_model(*args, **kwargs)

    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        is_plain, is_packed = not (args or kwargs), self.model_runner.kernel_report.repacked
        if is_plain and is_packed and self._sleep.stands_for_a_reload():
            return
        self._refuse_if_repacked("reload_weights")
        super().reload_weights(*args, **kwargs)

    def shutdown(self) -> None:
        _running.discard(self)
        _starting.discard(self)
        with watchdog.deadline("its last work"):
            super().shutdown()
