"""vLLM's model runner, with our kernels, fusion passes, KV cache allocation and graphs."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from tqdm import tqdm
from vllm.config import CompilationMode
from vllm.logger import init_logger
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.utils import KVBlockZeroer

from vllm_arc.compilation.fusion import FusionReport, fuse
from vllm_arc.config import architectures, cuda_only_models, sampling_params
from vllm_arc.device import DeviceError, current_device, watchdog
from vllm_arc.layers import bind_kernels
from vllm_arc.loading.damaged_files import naming_damaged_files
from vllm_arc.loading.loader import refuse_unloaded_embeddings
from vllm_arc.loading.lora_manager import CheckingLoRAManager
from vllm_arc.patches import on_demand
from vllm_arc.quantization import draft_head
from vllm_arc.quantization.host_weights import HostWeights
from vllm_arc.quantization.linear_method import Progress
from vllm_arc.scheduler import ADAPTER_FAILED
from vllm_arc.utils.progress import waiting
from vllm_arc.worker import kv_memory
from vllm_arc.worker.graphs.step_graphs import StepGraphs
from vllm_arc.worker.request_failures import EmptyMaskDetector
from vllm_arc.worker.steady_decode import SteadyDecode

logger = init_logger(f"vllm.{__name__}")


class ArcModelRunner(GPUModelRunner):
    """Adds to vLLM's runner at a few points. Only a steady decode step takes a path of our own."""

    _steady: SteadyDecode | None = None  # the last step's batch, if the next step may repeat it
    allows_steady_decode = False
    _missed_steps: list[Any] | None = None  # those that came while its memory was parked

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        """Loads the weights, and binds our kernels to the layers of the model and of its draft."""
        Progress.reset()
        self.host_weights = HostWeights(self.vllm_config)
        with (
            on_demand.first_model_made_within(self.host_weights.choosing()),
            naming_damaged_files(self.vllm_config),
            self._refusing_what_needs_cuda(),
            on_demand.embeddings_without_memory(draft_head.is_making_a_sharing_draft),
        ):
            super().load_model(*args, **kwargs)
        self.host_weights.log()
        if self.sampler is not None:
            self.sampler.compute_nans = True  # the scheduler fails a request by this count
            self._empty_masks = EmptyMaskDetector(self.sampler)
        model, draft = self.get_model(), getattr(self.speculator, "model", None)
        with watchdog.deadline("loading weights", watchdog.START_UP_STEPS):
            if draft is not None:
                refuse_unloaded_embeddings(draft)
                draft_head.quantize_shared_head(model, draft, self.vllm_config)
            self.kernel_report = bind_kernels(model, self.model_config.dtype, draft)
            current_device().synchronize()

    def _refusing_what_needs_cuda(self) -> AbstractContextManager[None]:
        on_nvidia = current_device().torch_type == "cuda"
        return cuda_only_models.refusing_what_needs_cuda(self.model_config.architectures, on_nvidia)

    def load_lora_model(self, *args: Any, **kwargs: Any) -> torch.nn.Module:
        model = super().load_lora_model(*args, **kwargs)
        self.lora_manager.__class__ = CheckingLoRAManager  # vLLM has no hook for another class
        self.lora_manager.accept_every_expert_layout()
        return model

    def prepare_kernels(self) -> None:
        """Builds the kernels of the loaded model, and runs the fusion passes on it."""
        device = current_device()
        model, draft = self.get_model(), getattr(self.speculator, "model", None)
        names = sorted(self.kernel_report.kernel_names())
        for name in tqdm(names, "Building kernels", disable=not self.load_config.use_tqdm_on_load):
            device.kernels[name]  # the first look-up builds it
        step = partial(self._dummy_run, skip_attn=True, is_profile=True)
        models = torch.nn.ModuleList([model] if draft is None else [model, draft])
        traceable = on_demand.take_compiled_modules(models)
        # A layer learns only from its first inputs whether it must fall back to torch, so one step
        # runs before the report is logged.
        with (
            waiting("Running a first step"),
            watchdog.deadline("its first step", watchdog.START_UP_STEPS),
            self._refusing_what_needs_cuda(),
        ):
            step(self.decode_query_len)
        lines = "\n  ".join(self.kernel_report.lines())
        logger.info("The %s kernels that serve this model:\n  %s", device.manifest.target, lines)
        architectures.warn_if_unconfirmed(self.model_config)
        self.fusion_report = FusionReport()
        if self.compilation_config.mode != CompilationMode.NONE:
            with (
                waiting("Tracing and fusing the model"),
                watchdog.deadline("its first step", watchdog.START_UP_STEPS),
            ):
                ops = self.kernel_report.ops
                self.fusion_report = fuse(models, ops, self.vllm_config, step, traceable)
        else:
            logger.info("Fusion is off, so torch computes what the model does between its layers.")

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        with on_demand.kv_cache_made_by(kv_memory.materialize):
            super().initialize_kv_cache(*args, **kwargs)
        self.cudagraph_manager = StepGraphs()
        self.allows_steady_decode = SteadyDecode.suits(self)

    def _init_kv_zero_meta(self) -> None:
        """Turns off the zeroing of new KV cache pages, unless Triton's attention is in use.

        A hybrid model's new attention pages may hold old recurrent states. Our attention never
        reads past a sequence's end, so those do no harm.
        """
        if getattr(self.vllm_config.attention_config.backend, "name", "") == "TRITON_ATTN":
            super()._init_kv_zero_meta()
        else:
            self.kv_block_zeroer = KVBlockZeroer(self.device, (), [], {}, 0)

    def add_requests(self, scheduler_output: Any) -> None:
        """Caps max_tokens, for which sys.maxsize means no limit, to fit the runner's 32 bits."""
        for request in scheduler_output.scheduled_new_reqs:
            if (params := request.sampling_params) and params.max_tokens > sampling_params.LONGEST:
                params.max_tokens = sampling_params.LONGEST
        super().add_requests(scheduler_output)

    def execute_model(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        if self._missed_steps is not None:
            return self._execute_asleep(scheduler_output, self._missed_steps)
        if self._steady and self._steady.is_repeated_by(scheduler_output):
            self.execute_model_state = self._steady.execute(scheduler_output)
            return None
        self._steady = None
        output = super().execute_model(scheduler_output, *args, **kwargs)
        if self.allows_steady_decode and not kwargs.get("dummy_run"):
            self._steady = SteadyDecode.after(self, scheduler_output)
        with torch.inference_mode():
            on_demand.forget_image_features(
                self.get_model(), scheduler_output.total_num_scheduled_tokens
            )
        return output

    def _execute_asleep(self, scheduler_output: Any, missed: list[Any]) -> Any:
        """Takes a step that only says which requests have ended, and touches no tensor."""
        if scheduler_output.total_num_scheduled_tokens:
            raise DeviceError("The engine is asleep. Wake it up first.")
        missed.append(scheduler_output)
        return self.kv_connector.no_forward(scheduler_output)

    def sample(self, hidden_states: torch.Tensor, input_batch: Any, grammar_output: Any) -> Any:
        """Samples, and marks in `num_nans` the requests that must fail (request_failures.py)."""
        self._empty_masks.begin(input_batch, has_grammar=grammar_output is not None)
        if self._steady and grammar_output is None:
            output = (self.rejection_sampler or self.sampler)(self._steady.logits(), input_batch)
        else:
            output, *_ = super().sample(hidden_states, input_batch, grammar_output)
        self._empty_masks.end(output, input_batch, self.decode_query_len)
        if self.lora_config and self.lora_manager.failed:
            adapters = self.lora_state.lora_ids[input_batch.idx_mapping_np].tolist()
            failed = [adapter in self.lora_manager.failed for adapter in adapters]
            output.num_nans.masked_fill_(torch.tensor(failed, device=self.device), ADAPTER_FAILED)
        return output, output.num_sampled, output.num_rejected

    def _get_num_drafted_and_verified(self, input_batch: Any) -> tuple[Any, Any]:
        """Leaves these counts to the scheduler, unless the end of a prompt may be padded.

        Otherwise every draft that it scheduled is verified, and counting takes six launches.
        """
        if input_batch.has_prefill:
            return super()._get_num_drafted_and_verified(input_batch)
        return None, None

    @torch.inference_mode()
    def capture_graphs(self) -> None:
        self._steady = None  # the capture overwrites its inputs
        self.cudagraph_manager.capture(self)
        if self.allows_steady_decode:
            current_device().kernels["advance_decode"]  # the first look-up builds it

    def release_graphs(self) -> None:
        """Prepares for sleep. No step can run until resume()."""
        self._steady = self.execute_model_state = None
        self._missed_steps = self._missed_steps or []
        self.cudagraph_manager.release(self)

    @torch.inference_mode()
    def resume(self) -> None:
        """Renews all that holds the addresses of tensors, which sleep has changed."""
        missed, self._missed_steps = self._missed_steps or [], None
        self.block_tables.init_block_table_layout_tensors()
        self._init_kv_zero_meta()
        for step in missed:
            self.finish_requests(step)
            self.free_states(step)
        self.capture_graphs()

    def shutdown(self) -> None:
        self._steady = None
        super().shutdown()
