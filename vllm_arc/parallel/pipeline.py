"""What passes between pipeline stages: a step's activations forward, and its tokens back.

The activations take the group's link. The tokens are few, and always go through the host.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from vllm.sequence import IntermediateTensors
from vllm.v1.worker.gpu.pp_utils import PendingRecv, PPHandler, compute_need_sampled_mask

from vllm_arc.device import current_device


class Activations:
    """Sends a stage's intermediate tensors to the next stage. Their shapes go ahead, by gloo."""

    def __init__(self) -> None:
        self._sending: list[Any] = []

    def send(self, tensors: dict[str, Tensor], group: Any) -> None:
        for handle in self._sending:
            handle.wait()
        device, link, to = current_device(), group.device_communicator.link, group.rank_in_group + 1
        # On the peer path the next stage's card spins from when it has the shapes until the tensors
        # come, which a card that cannot be preempted must not do for a whole step.
        if not device.can_preempt:
            device.synchronize_stream()
        layouts = {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
        self._sending = [group.isend_object(layouts, dst=to)]
        # A link sends a copy, so the next replay of a graph may overwrite the tensors.
        self._sending += [link.send(t.contiguous(), to) for t in tensors.values() if t.numel()]

    def recv(self, group: Any) -> IntermediateTensors:
        link, source = group.device_communicator.link, group.rank_in_group - 1
        tensors = {
            name: torch.empty(shape, dtype=dtype, device=current_device().torch_device)
            for name, (shape, dtype) in group.recv_object(src=source).items()
        }
        for tensor in tensors.values():
            if tensor.numel():
                link.receive(tensor, source)
        return IntermediateTensors(tensors)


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
