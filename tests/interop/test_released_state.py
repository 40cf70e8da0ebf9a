import torch

import tffs
from tests.support.checkpoint_contents import MATRIX
from tests.support.tensors import FIXTURES


def test_torch_tensors_that_tffs_0_1_0_saved_come_back_as_their_kinds():
    state = tffs.load_checkpoint(FIXTURES.parent / "tffs-0.1.0" / "state" / "torch.ckpt")
    tensors = [state[name] for name in ("tensor", "trained", "frozen")]
    assert [(type(tensor), tensor.requires_grad) for tensor in tensors] == [
        (torch.Tensor, False),
        (torch.nn.Parameter, True),
        (torch.nn.Parameter, False),
    ]
    assert [tensor.tolist() for tensor in tensors] == [(MATRIX + n).tolist() for n in range(3)]
