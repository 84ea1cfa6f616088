"""What passes between pipeline stages: a step's activations forward, and its tokens back.

Both are small and go through the host, so a pipeline needs neither peer access nor oneCCL.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from vllm.sequence import IntermediateTensors
from vllm.v1.worker.gpu.pp_utils import PendingRecv, PPHandler, compute_need_sampled_mask


class Activations:
    """Sends a stage's intermediate tensors to the next stage, through gloo."""

    def __init__(self) -> None:
        self._sending: list[Any] = []

    def send(self, tensors: dict[str, Tensor], group: Any) -> None:
        # The tensors are copied, since the next replay of a graph overwrites them.
        on_host = {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
        for handle in self._sending:
            handle.wait()
        group._pending_isends.clear()  # gloo's handles never report that they are complete
        self._sending = group.isend_tensor_dict(on_host)

    def recv(self, group: Any) -> IntermediateTensors:
        return IntermediateTensors(group.recv_tensor_dict())


class SampledTokens(PPHandler):
    """Broadcasts the last stage's sampled tokens to the other stages, through gloo.

    The message is int64 [num_reqs, 3]: each request's token, and its numbers of sampled and of
    rejected tokens.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # vLLM calls main_stream.wait_event() on each queued event, which here is a gloo handle.
        self.main_stream = self

    def wait_event(self, arrival: Any) -> None:
        arrival.wait()

    def broadcast(
        self, sampled_token_ids: Tensor, num_sampled: Tensor, num_rejected: Tensor, input_batch: Any
    ) -> None:
        if compute_need_sampled_mask(input_batch) is not None:
            message = torch.stack([sampled_token_ids[:, 0], num_sampled, num_rejected], 1).cpu()
            dist.broadcast(message, self.last_rank, self.broadcast_group)

    def receive(self, input_batch: Any, recv_drafts: bool) -> bool:
        if (wanted := compute_need_sampled_mask(input_batch)) is None:
            return False
        message = torch.empty((input_batch.num_reqs, 3), dtype=torch.int64, device="cpu")
        arrival = dist.broadcast(message, self.last_rank, self.broadcast_group, async_op=True)
        rows = input_batch.idx_mapping, input_batch.idx_mapping_np
        self.queue[-1] = PendingRecv(
            arrival,
            message[:, :1],
            message[:, 1],
            message[:, 2],
            *rows,
            wanted,
            self.req_idx_gen_np[rows[1]],
        )
        return bool(wanted.all())

    def get_prev_sampled_outputs(self) -> dict[str, Any] | None:
        if outputs := super().get_prev_sampled_outputs():
            for name, dtype in (
                ("sampled_tokens", torch.int64),
                ("num_sampled", torch.int32),
                ("num_rejected", torch.int32),
            ):
                outputs[name] = outputs[name].to(self.device, dtype).contiguous()
        return outputs
