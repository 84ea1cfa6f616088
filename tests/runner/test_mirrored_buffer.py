import torch

from tests.support.launches import launches
from vllm_arc.worker.mirrored_buffer import MirroredBuffer


def test_only_new_contents_are_copied(main_device):
    buffer = MirroredBuffer(4, torch.int32)
    for values, copies in (([1, 2], 1), ([1, 2], 0), ([1, 2, 0], 1), ([1, 3, 0], 1), ([1, 2], 1)):
        buffer.np[: len(values)] = values
        with launches() as names:
            sent = buffer.uva(len(values))
        assert names.count("torch.copy_") == copies and sent.tolist() == values
