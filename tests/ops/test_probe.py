import pytest
import torch
import torch.nn.functional as F

from dnc_ext.ops.probe import Sgd, train_probes, train_probes_reference


def problem(episodes, ways, shots, width, epochs):
    labels = torch.arange(ways).repeat_interleave(shots)
    centres = torch.randn(episodes, ways, width)
    rows = (centres[:, labels] + torch.randn(episodes, len(labels), width)).relu()
    weights = torch.randn(episodes, ways, width + 1) * width**-0.5
    order = torch.rand(episodes, epochs, len(labels)).argsort(-1)
    return F.pad(rows, (0, 1), value=1), labels, weights, order


def train_with_torch(rows, labels, weights, order, sgd):
    """One probe, as the benchmark's code trains it, in float64."""
    head = torch.nn.Linear(rows.shape[1] - 1, len(weights), dtype=torch.float64)
    head.load_state_dict({"weight": weights[:, :-1], "bias": weights[:, -1]})
    optimizer = torch.optim.SGD(head.parameters(), sgd.rate, sgd.momentum, sgd.dampening, sgd.decay)
    for permutation in order:
        for members in permutation.split(sgd.batch):
            optimizer.zero_grad()
            F.cross_entropy(head(rows[members, :-1].double()), labels[members]).backward()
            optimizer.step()
    return torch.cat([head.weight, head.bias[:, None]], dim=1).detach()


CASES = {
    "the paper's 5-shot": ((1, 5, 5, 512, 100), Sgd()),
    "1-shot, with a last batch of one": ((3, 5, 1, 32, 10), Sgd()),
    "more classes than lanes or threads": ((2, 37, 2, 8, 2), Sgd(5, 0.1, 0.5, 0.0, 0.2)),
    "a batch larger than the support": ((2, 2, 1, 3, 4), Sgd(8, 0.1, 0.9, 0.3, 0.0)),
}


@pytest.mark.parametrize(("shape", "sgd"), CASES.values(), ids=CASES)
def test_kernel_matches_torch_sgd(device, shape, sgd):
    rows, labels, weights, order = inputs = problem(*shape)
    trained = train_probes(*(tensor.to(device) for tensor in inputs), sgd)
    for episode, found in enumerate(trained.cpu()):
        expected = train_with_torch(rows[episode], labels, weights[episode], order[episode], sgd)
        torch.testing.assert_close(found.double(), expected, atol=2e-5, rtol=1e-5)


def test_reference_matches_torch_sgd():
    rows, labels, weights, order = problem(2, 5, 2, 16, 5)
    trained = train_probes_reference(rows.double(), labels, weights.double(), order, Sgd())
    torch.testing.assert_close(
        trained[1], train_with_torch(rows[1], labels, weights[1], order[1], Sgd())
    )


def test_large_features_do_not_overflow_the_softmax(device):
    rows, labels, weights, order = problem(2, 3, 2, 16, 3)
    rows *= 1000
    trained = train_probes(*(tensor.to(device) for tensor in (rows, labels, weights, order)), Sgd())
    expected = train_probes_reference(rows.double(), labels, weights.double(), order, Sgd())
    torch.testing.assert_close(trained.cpu().double(), expected, atol=1e-3, rtol=1e-4)
