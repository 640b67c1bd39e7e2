import torch

from recmodels.ops.log_sums import log_sums


@torch.enable_grad()
def test_log_sums_and_their_gradients_are_those_of_logsumexp():
    inputs = [(2 * torch.randn(shape)).requires_grad_() for shape in ((7, 3), (11, 3), (11,))]
    queries, keys, biases = (own.double() for own in inputs)
    weights = torch.randn(7)
    is_left_out = torch.eye(7, 11).bool()
    expected = (queries @ keys.T + biases).masked_fill(is_left_out, -torch.inf).logsumexp(1).float()
    results = log_sums(*inputs, is_left_out), expected
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-5)
    torch.testing.assert_close(
        *(torch.autograd.grad(own, inputs, weights) for own in results), atol=1e-3, rtol=1e-3
    )
