"""The heads against their formulas, and the eleven invariants, in float64."""

from functools import partial
from itertools import combinations, permutations

import pytest
import torch
from torch.testing import assert_close

from dnc_ext.errors import InputError
from dnc_ext.fewshot import (
    CTX,
    DSN,
    FRN,
    ProtoNet,
    evaluation,
    sample_episodes,
    score_head,
)
from dnc_ext.fewshot.heads.ridge import ridge_errors
from dnc_ext.fewshot.heads.tdm import class_scores
from tests.fewshot import formulas

D = 8
KINDS = {
    "protonet": ProtoNet,
    "protonet-pooled": partial(ProtoNet, pool=True),
    "dsn": DSN,
    "dsn-affine": partial(DSN, affine=True),
    "ctx": partial(CTX, width=6),
    "frn": FRN,
    "frn-rescaled": partial(FRN, rescale=True),
}
every_kind = pytest.mark.parametrize("kind", KINDS)
with_and_without = pytest.mark.parametrize("tdm", [False, True])


def make(kind, tdm=False):
    """No parameter or statistic keeps a neutral initial value."""
    head = KINDS[kind](D, tdm).double().eval()
    for tensor in head.state_dict().values():
        if tensor.is_floating_point():
            tensor += 0.3 * torch.rand_like(tensor) - 0.1
    return head


def plain_twin(kind, head):
    twin = make(kind)
    twin.load_state_dict(head.state_dict(), strict=False)
    return twin


def episode(shots=3, ways=3, queries=4):
    return torch.rand(ways, shots, D, 2, 3).double(), torch.rand(queries, D, 2, 3).double()


def as_maps(rows):
    """Positions × channels, as nested lists → (…, d, r, 1)"""
    return torch.tensor(rows).double().mT[..., None]


def fix_weights(head, weights):
    head.tdm.register_forward_hook(lambda _, __, found: found * 0 + torch.tensor(weights))
    return head


@every_kind
@pytest.mark.parametrize("tdm", [False, True, "support", "query"])
@pytest.mark.parametrize("shots", [1, 3])  # FRN: 6 and 18 rows, on either side of 8 channels
def test_values_and_gradients_equal_the_plain_loop(kind, tdm, shots):
    head = make(kind, tdm)
    inputs = [x.requires_grad_() for x in episode(max(shots, head.least_shots))]
    ours, expected = head(*inputs), formulas.logits(head, *inputs)
    assert_close(ours, expected)
    if kind != "dsn-affine":  # the gradient of the loop's full SVD is undefined
        leaves, direction = [*inputs, *head.parameters()], torch.randn_like(ours)
        assert_close(*(torch.autograd.grad(y, leaves, direction) for y in (ours, expected)))


def test_affine_dsn_has_a_true_gradient_and_takes_repeated_shots():
    head, (support, query) = make("dsn-affine"), episode()
    assert torch.autograd.gradcheck(head, (support.requires_grad_(), query), fast_mode=True)
    assert_close(head(support[:, [0, 1, 1]], query), head(support[:, :2], query))


@every_kind
def test_1_weights_of_one_give_the_plain_head_and_enter_squared(kind):
    head, inputs = make(kind, True), episode()
    plain = plain_twin(kind, head)(*inputs)
    assert not torch.allclose(head(*inputs), plain)
    for block in head.tdm.children():
        block.reduce.weight.data.zero_()
    assert_close(head(*inputs), plain)
    power = 1 if kind == "dsn-affine" else 2  # its logit is the root of the distance
    assert_close(fix_weights(head, 1.5)(*inputs), 1.5**power * plain)


@every_kind
def test_2_weights_are_bounded_and_only_training_is_noisy(kind):
    head, (support, query) = make(kind, True), episode()
    assert head(support, query).equal(head(support, query))
    for block in head.tdm.children():  # saturates two channels, so that noise would step outside
        block.norm.bias.data += 10
        block.reduce.weight.data[:2] = torch.tensor([[100], [-100]])
    for training in (False, True):
        weights = head.train(training).channel_weights(support, query)
        assert 0 <= weights.min() < 0.01
        assert 1.99 < weights.max() <= 2
    for block in head.tdm.children():
        block.reduce.weight.data.zero_()
    noise = head.channel_weights(support, query) - 1
    assert 0.15 < noise.abs().max() <= 0.2
    assert len(noise.unique()) == noise.numel()


@every_kind
def test_2_each_part_alone_ignores_the_other_side(kind):
    by_class = make(kind, "support").channel_weights(*episode())
    assert (by_class == by_class[:1]).all() == (kind != "ctx")
    assert not (by_class == by_class[:, :1]).all()
    by_query = make(kind, "query").channel_weights(*episode())
    assert (by_query == by_query[:, :1]).all()
    assert not (by_query == by_query[:1]).all()


@every_kind
@with_and_without
def test_3_order_and_other_queries_do_not_matter(kind, tdm):
    head, (support, query) = make(kind, tdm), episode()
    logits, order = head(support, query), [2, 0, 1]
    assert_close(head(support[order], query), logits[:, order])
    assert_close(head(support, query[[3, 1, 0, 2]]), logits[[3, 1, 0, 2]])
    assert_close(head(support[:, order], query), logits)
    assert_close(head(support, query[1:2]), logits[1:2])


@every_kind
@with_and_without
def test_4_only_heads_that_flatten_see_the_order_of_a_querys_positions(kind, tdm):
    head, (support, query) = make(kind, tdm), episode()
    same = torch.allclose(head(support, query), head(support, query.flip(-1).roll(1, -2)))
    assert same == (kind not in ("protonet", "dsn-affine"))


def test_5_frn_fits_on_unweighted_features():
    support, query = as_maps([[[[1, 0]]], [[[0, 1]]]]), as_maps([[[1, 1]]])
    weights = [1.5, 0.5]
    near = partial(pytest.approx, abs=1e-4)
    assert -FRN(2).double()(support, query)[0, 0].item() == near(10 / 9)
    weighted = fix_weights(FRN(2, True).double().eval(), weights)
    assert -weighted(support, query)[0, 0].item() == near(0.5)
    scale = torch.tensor(weights)[:, None, None]
    assert -FRN(2).double()(support * scale, query * scale)[0, 0].item() == near(0.3244)


@pytest.mark.parametrize("count", [5, 12])
def test_6_both_forms_of_the_hat_matrix_agree_and_the_smaller_is_solved(count, monkeypatch):
    s, query = torch.randn(count, D).double(), torch.randn(7, D).double()
    hat = s.T @ torch.inverse(s @ s.T + 0.5 * torch.eye(count)) @ s
    assert_close(hat, torch.inverse(s.T @ s + 0.5 * torch.eye(D)) @ s.T @ s)
    assert_close(hat, hat.T)
    assert -1e-12 < torch.linalg.eigvalsh(hat).min() < torch.linalg.eigvalsh(hat).max() < 1
    sides, solve = [], torch.cholesky_solve
    monkeypatch.setattr(
        torch, "cholesky_solve", lambda b, a: sides.append(a.shape[-1]) or solve(b, a)
    )
    errors = ridge_errors(s[None, None], query[None, :, None], 0.5, 1)
    assert_close(errors[0, :, 0], (query - query @ hat) ** 2)
    assert sides == [min(count, D)]


def test_7_dsn_is_frn_on_one_position():
    support, query = (maps[..., :1, :1] for maps in episode(shots=3))
    frn = FRN(D).double()
    frn.log_ridge.data = torch.tensor((0.01 - 1e-6) * D / 3, dtype=torch.float64).log()
    assert_close(DSN(D).double()(support, query) * D, frn(support, query))


def test_8_ctx_aligns_by_a_weighted_mean():
    head, (support, query) = make("ctx"), episode()

    def aligned():
        return head.errors(head.encode(support[None]), head.encode(query[None]))[1][0]

    support[:, :, 0] = 1
    head.project.weight.data[-1] = torch.eye(D)[0]  # a value of 1 everywhere gives A's row sums
    assert_close(aligned()[..., -1], torch.ones(4, 3, 6).double())
    head.project.weight.data[: head.width] = 0
    mean = head.encode(support)[..., head.width :].mean((1, 2))
    assert_close(aligned(), mean[None, :, None].expand(4, -1, 6, -1))


def test_9_worked_class_scores():
    prototypes = [[[1, 0, 2], [3, 0, 0]], [[0, 2, 4], [1, 1, 4]], [[0, 0, 0], [6, 0, 3]]]
    intra, inter = class_scores(torch.tensor(prototypes).double())
    assert intra.tolist() == [[2, 1, 1], [2.5, 0.5, 4], [4.5, 4.5, 0]]
    assert inter.tolist() == [[0.5, 4, 2], [0.5, 0.5, 8.5], [10, 1, 2.5]]


def test_10_frns_auxiliary_loss():
    loss, (support, _) = make("frn").auxiliary_loss, episode()
    assert_close(loss(support * 37), loss(support))
    assert 0.0149 < loss(torch.ones(200, 1, D, 1, 1)) < 0.015  # the worst case
    assert loss(support * torch.eye(3, D)[:, None, :, None, None]) == 0


def test_auxiliary_losses_equal_their_formulas():
    support, _ = episode()
    maps = support.flatten(-2).mT
    for kind, rows in (("frn", maps.flatten(1, 2)), ("dsn", maps.mean(2))):
        pairs = combinations(rows / rows.norm(), 2)
        expected = 0.03 * sum(((a @ b.T) ** 2).sum() for a, b in pairs)
        assert_close(make(kind, True).auxiliary_loss(support), expected)
    pairs = permutations([formulas.subspace(shots)[1] for shots in maps], 2)
    expected = 0.03 * sum(((a.T @ b) ** 2).sum() for a, b in pairs)
    assert_close(make("dsn-affine").auxiliary_loss(support), expected)
    assert make("protonet").auxiliary_loss(support) == make("ctx").auxiliary_loss(support) == 0


@every_kind
@pytest.mark.parametrize("shots", [1, 3])
def test_11_tdm_has_its_parameters_and_all_train(kind, shots):
    head = make(kind, True).train()
    width = 6 if kind == "ctx" else D
    assert sum(p.numel() for p in head.tdm.parameters()) == 12 * width * (width + 1)
    logits = head(*episode(max(shots, head.least_shots)))
    torch.nn.functional.cross_entropy(logits, torch.tensor([0, 1, 2, 0])).backward()
    for name, parameter in head.named_parameters():
        if parameter.requires_grad:
            assert parameter.grad.isfinite().all(), name
            assert parameter.grad.any(), name


def test_defaults_follow_the_backbones_width():
    assert (ProtoNet(64).pool, ProtoNet(640).pool) == (False, True)
    assert (FRN(64).rescale, FRN(640).rescale) == (False, True)


@every_kind
def test_heads_stay_in_float32_under_autocast(kind):
    head, (support, query) = make(kind, True).float(), (x.bfloat16() for x in episode())
    with torch.autocast("cpu"):
        logits = head(support, query)
    assert_close(logits, head(support.float(), query.float()))


def test_bad_shapes_are_refused():
    support, query = episode()
    with pytest.raises(InputError, match=r"takes support \(N, K, 9, H, W\)"):
        FRN(9)(support, query)
    with pytest.raises(InputError, match="takes support"):
        FRN(D)(support, query[..., :1])
    with pytest.raises(InputError, match="at least 2 ways"):
        FRN(D)(support[:1], query)
    with pytest.raises(InputError, match="of 2 shots"):
        DSN(D, affine=True)(support[:, :1], query)
    with pytest.raises(InputError, match="tdm must be"):
        FRN(D, "both")


def labeled_maps(shots=2):
    labels = torch.arange(40) % 5
    maps = torch.rand(40, D, 2, 3).double() + 0.3 * torch.rand(5, D, 2, 3)[labels]
    return maps, sample_episodes(labels, "abcde", shots, ways=3, queries=4, episodes=23)


def accuracy(logits):
    return 100 * (logits.argmax(1) == torch.arange(12) // 4).sum().item() / 12


@every_kind
@with_and_without
def test_batches_on_cached_maps_equal_single_episodes(kind, tdm, monkeypatch):
    monkeypatch.setattr(evaluation, "CPU_BATCH_VALUES", 10_000)  # a short last batch
    head, (maps, episodes) = make(kind, tdm), labeled_maps()
    support, query = episodes.support, episodes.query.flatten(1)
    expected = torch.stack([head(maps[s], maps[q]) for s, q in zip(support, query, strict=True)])
    assert_close(head(maps[support], maps[query]), expected)
    for pairs in (1, 10**6):  # ProtoNet without and with its table
        assert_close(head.cache(maps, pairs).logits(support, query), expected)
    score = score_head(head.train(), maps, episodes)
    assert score.accuracies == tuple(map(accuracy, expected))
    assert head.training


def test_a_mirror_image_is_a_second_shot():
    head, (maps, episodes) = make("dsn-affine"), labeled_maps(shots=1)
    both = torch.cat([maps[episodes.support], maps.flip(-1)[episodes.support]], 2)
    expected = map(accuracy, head(both, maps[episodes.query.flatten(1)]))
    assert score_head(head, maps, episodes, mirrored=maps.flip(-1)).accuracies == tuple(expected)


@every_kind
def test_maps_that_are_not_finite_get_no_score(kind):
    maps, episodes = labeled_maps()
    maps[episodes.support[5, 1, 0], 0, 0, 0] = torch.nan
    with pytest.raises(InputError, match="not finite"):
        score_head(make(kind), maps, episodes)
