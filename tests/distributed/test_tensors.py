import tempfile

import pytest
import torch

from sayso.distributed import tensors
from sayso.distributed.group import join
from sayso.distributed.launch import run_workers

SHAPES = [(3, 50), (), (7,), (0,), (4, 5), (2,)]


def gradient(rank, index, dtype):
    """The last weight has a gradient on no worker, and the one before it on worker 1 alone, transposed."""
    values = torch.randn(
        SHAPES[index], generator=torch.Generator().manual_seed(10 * rank + index), dtype=dtype
    )
    if index < 4:
        return values
    return values.T.contiguous().T if (index, rank) == (4, 1) else None


def exchange(folder):
    tensors.CELLS, tensors.BUCKET, tempfile.tempdir = 250, 10, folder  # so that it takes several rounds
    found = {}
    with join(60) as group:
        for dtype in (torch.float32, torch.float64):  # through shared memory, and through gloo
            weights = [torch.full(shape, group.rank + 1, dtype=dtype, requires_grad=True) for shape in SHAPES]
            for index, weight in enumerate(weights):
                weight.grad = gradient(group.rank, index, dtype)
            tensors.sum_gradients(weights, group)
            tensors.copy_from_main(weights, group)
            found[dtype] = weights, [weight.grad for weight in weights]
        return group.gather(found), tensors.shared_table(group) is not None


@pytest.mark.slow
def test_gradients_are_summed_and_weights_follow_rank_0(tmp_path):
    workers, shared = run_workers(exchange, str(tmp_path), workers=3)
    assert shared
    assert not list(tmp_path.iterdir())
    for dtype, (weights, sums) in workers[2].items():
        parts = [[gradient(rank, index, dtype) for rank in range(3)] for index in range(5)]
        expected = [sum(part for part in row if part is not None) for row in parts]
        torch.testing.assert_close(sums, [*expected, None])
        assert all((weight == 1).all() for weight in weights)
    torch.testing.assert_close(workers[0], workers[2], atol=0, rtol=0)
