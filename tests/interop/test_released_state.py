import jax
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


def test_jax_arrays_and_torch_values_that_tffs_0_2_0_saved_come_back_as_their_kinds():
    state = tffs.load_checkpoint(FIXTURES.parent / "tffs-0.2.0" / "state" / "frameworks.ckpt")
    assert isinstance(state["jax"], jax.Array) and state["jax"].tolist() == MATRIX.tolist()
    assert repr(state["torch"]) == repr(
        [torch.bfloat16, torch.device("cuda:0"), torch.Size([2, 3])]
    )
