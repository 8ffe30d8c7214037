import torch
from hypothesis import given
from hypothesis import strategies as st

from dora_adapters import dora
from dora_adapters.dora import Update


@given(st.integers(1, 40), st.integers(2, 40), st.integers(1, 64), st.floats(-4, 4))
def test_the_factored_norm_equals_the_dense_one(width, depth, rank, scale):
    torch.manual_seed(width)
    weight = torch.randn(width, depth)
    update = Update(torch.randn(rank, depth), torch.randn(width, rank), scale)
    found = dora.adapted_norm(update, dora.squared_norm(weight), dora.projected(weight, update.a))
    expected = (weight.double() + scale * update.b.double() @ update.a.double()).norm(dim=1)
    known = ~found.isnan()
    torch.testing.assert_close(found[known].double(), expected[known], rtol=1e-4, atol=0)
    torch.testing.assert_close(
        dora.dense_norm(weight, update).double(), expected, rtol=1e-4, atol=1e-5
    )


def test_a_row_that_cancels_is_left_to_the_dense_norm():
    weight = torch.randn(2, 64)
    update = Update(weight[:1].clone(), torch.tensor([[-0.9999], [0.1]]), 1.0)
    norm = dora.adapted_norm(update, dora.squared_norm(weight), dora.projected(weight, update.a))
    assert norm.isnan().tolist() == [True, False]
