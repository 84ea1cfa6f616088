from vllm_arc.worker.triton_overrides.gumbel import apply_temperature
from vllm_arc.worker.triton_overrides.logit_bias import apply_logit_bias
from vllm_arc.worker.triton_overrides.penalties import apply_penalties

temperature, token_lists, penalties = apply_temperature, apply_logit_bias, apply_penalties
