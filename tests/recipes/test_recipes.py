"""The recipes' parts, against dense calculations in NumPy, SciPy and scikit-learn."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.linalg import eigh
from scipy.special import log_softmax, softmax
from sklearn.decomposition import PCA
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import kneighbors_graph
from sklearn.preprocessing import normalize

from dnc_ext.recipes.losses import neighbor_loss, neighbor_targets, nt_xent
from dnc_ext.recipes.neighbors import density, graph, guard, metric
from dnc_ext.recipes.neighbors import teacher as teacher_module
from dnc_ext.recipes.neighbors.describe import Description
from dnc_ext.recipes.neighbors.judge import judge
from dnc_ext.recipes.neighbors.teacher import first_teacher


def unit_rows(rows, width):
    return F.normalize(torch.randn(rows, width, dtype=torch.float64))


def adjacency(vectors, count):
    return kneighbors_graph(np.asarray(vectors), count, metric="cosine").toarray()


def off_diagonal(matrix):
    return matrix[~np.eye(len(matrix), dtype=bool)].reshape(len(matrix), -1)


def test_search_in_chunks_matches_sklearn(monkeypatch):
    monkeypatch.setattr(graph, "CHUNK_VALUES", 7 * 50)
    vectors = unit_rows(50, 6)
    found = torch.zeros(50, 50).scatter(1, graph.nearest(vectors, 5), 1)
    np.testing.assert_array_equal(found, adjacency(vectors, 5))


def test_clustering_counts_linked_pairs():
    vectors = unit_rows(40, 3)
    links = adjacency(vectors, 8)
    pairs = [links[pair] for row in links for pair in itertools.permutations(row.nonzero()[0], 2)]
    assert graph.clustering(graph.nearest(vectors, 8)) == pytest.approx(np.mean(pairs))


@pytest.mark.parametrize("chunk", [4, 1 << 24])
def test_near_copies_of_a_kept_row_are_dropped(monkeypatch, chunk):
    monkeypatch.setattr(graph, "CHUNK_VALUES", chunk)
    angles = torch.tensor([0, 0.1, 0.2, 0.3, 2, 0])  # a slow pan, another scene, and a copy
    upright, mirrored = (torch.stack([a.cos(), a.sin()], 1) for a in (angles, angles + 0.12))
    assert graph.distinct(upright, mirrored).tolist() == [0, 2, 4]
    assert graph.distinct(upright, upright).tolist() == [0, 1, 2, 3, 4]


def test_hubs_are_discounted():
    vectors = unit_rows(50, 4)
    similarity = (vectors @ vectors.T).fill_diagonal_(-np.inf).numpy()
    discounted = similarity - 0.5 * np.sort(similarity)[:, -10:].mean(1)
    found = graph.nearest(vectors, 5, discount_hubs=True)
    np.testing.assert_array_equal(found, np.argsort(-discounted)[:, :5])
    assert not found.equal(graph.nearest(vectors, 5))


def clustered(width):
    return unit_rows(10, width).repeat(9, 1) + 0.01 * unit_rows(90, width)


def test_judge_is_far_only_when_the_output_echoes_the_inner_layers():
    insides, news = clustered(32), clustered(16)[torch.randperm(90)]

    def judged(output, means=(insides,) * 6, rows=90):
        upright, mirrored = (Description(means, [], output()) for _ in range(2))
        return judge(upright, mirrored, [upright], torch.arange(rows))

    def echo():
        return insides + 1.5 * unit_rows(90, 32)  # other noise in the mirror

    far, near = judged(echo), judged(lambda: news)
    assert (far.far, near.far, near.stability) == (1, 0, 1)
    assert far.stability < 0.8
    assert judged(echo, means=()).far == judged(echo, rows=7).far == 0


def skewed():
    """400 rows of one class and 10 each of ten others, all as widely spread."""
    labels = torch.cat([torch.zeros(400), torch.arange(1, 11).repeat(10)]).long()
    return unit_rows(11, 32)[labels] + 0.3 * unit_rows(500, 32), labels


@pytest.mark.parametrize("far", [0, 1])
def test_the_draw_evens_out_a_common_class_and_leaves_even_ones(far):
    rows, labels = skewed()
    uneven, even = (first_teacher([Description([x], [], x)], far) for x in (rows, rows[400:]))
    assert (uneven.skew, even.skew) == (1, 0)
    assert 1 / 11 < torch.bincount(labels, uneven.weights)[0] < 0.2
    shares = torch.bincount(labels[400:] - 1, even.weights)
    assert shares.tolist() == pytest.approx([0.1] * 10, abs=0.04)


def test_bursts_of_near_copies_are_no_rare_classes():
    rows = unit_rows(5, 32).repeat(70, 1) + 0.5 * unit_rows(350, 32)
    rows = torch.cat([rows, rows[:20].repeat(8, 1) + 0.01 * unit_rows(160, 32)])
    sizes = [Description([rows], [], rows)]
    assert first_teacher(sizes, 1, originals=torch.arange(350)).skew == 0
    assert first_teacher(sizes, 1).skew > 0.5


def test_the_description_that_clusters_has_the_say():
    knowing, noise = clustered(32), unit_rows(90, 32)
    labels = torch.arange(90) % 10
    for own, outside in (knowing, [noise, noise]), (noise, [noise, knowing]):
        partners = first_teacher([Description([own], [], own)], 1, outside).partners
        assert (labels[partners[:, :9]] == labels[:, None]).all()


@pytest.mark.parametrize("scale", [1, 1e30])
@pytest.mark.parametrize("classes", [3, 10])
def test_a_teacher_of_one_vector_a_class_has_the_say(classes, scale):
    labels = torch.arange(600) % classes
    own = (unit_rows(60, 8).repeat_interleave(10, 0) + 0.5 * unit_rows(600, 8)).float()
    outside = [scale * F.one_hot(labels).float()]
    partners = first_teacher([Description([own], [], own)], 1, outside).partners
    assert (labels[partners] == labels[:, None]).float().mean() > 0.95


def test_a_well_spread_choice_holds_the_rare_classes():
    rows, labels = skewed()
    chosen = density.well_spread(rows, 80)
    assert len(set(chosen)) == 80
    assert (labels[chosen] > 0).sum() > 40  # 16 in a random one
    assert len(density.well_spread(torch.ones(9, 4), 3)) == 3


def test_separation_matches_sklearns_area_under_the_curve():
    vectors, labels = unit_rows(13, 4), torch.tensor([0, 1, 2] * 4 + [3])
    same, similarity = (
        off_diagonal(x.numpy()) for x in (labels[:, None] == labels, vectors @ vectors.T)
    )
    expected = np.mean([roc_auc_score(same[row], similarity[row]) for row in range(12)])
    assert guard.separation(vectors, labels) == pytest.approx(expected)


def test_principal_components_match_sklearn():
    rows = torch.randn(24, 40, dtype=torch.float64) * 0.7 ** torch.arange(40)
    pca = PCA(6, svd_solver="full")  # one for every four rows
    expected = normalize(pca.fit_transform(rows) / pca.singular_values_**0.25)
    found = metric.principal(rows)
    np.testing.assert_allclose(found @ found.T, expected @ expected.T, atol=1e-6)


def test_a_weight_counts_as_copies_do():
    rows, copies = torch.randn(80, 5, dtype=torch.float64), torch.randint(1, 4, (80,))
    found = metric.principal(rows, copies.double() / copies.sum()).repeat_interleave(copies, 0)
    expected = metric.principal(rows.repeat_interleave(copies, 0))
    np.testing.assert_allclose(found @ found.T, expected @ expected.T, atol=1e-6)


def test_refining_matches_scipys_discriminant_analysis():
    rows = torch.randn(60, 7, dtype=torch.float64) * 0.8 ** torch.arange(7) + 1
    middle = (rows - rows.mean(0)).numpy()
    expected = normalize(middle)
    for _ in range(6):
        neighbors = graph.nearest(torch.from_numpy(expected), 5, discount_hubs=True)
        within = sum(np.outer(d, d) for d in (middle[:, None] - middle[neighbors]).reshape(-1, 7))
        within += 0.1 * np.trace(within) / 7 * np.eye(7)
        expected = normalize(middle @ eigh(middle.T @ middle, within)[1])
    found = metric.refined(rows)
    np.testing.assert_allclose(found @ found.T, expected @ expected.T, atol=1e-8)


def test_refining_quiets_what_varies_within_every_class():
    labels = torch.arange(360) % 6
    kinds = torch.eye(6, dtype=torch.float64)[labels] + 0.1 * unit_rows(360, 6)
    rows = torch.cat([kinds, 0.7 * torch.randn(360, 4, dtype=torch.float64)], 1)
    before, after = (guard.separation(x, labels) for x in (F.normalize(rows), metric.refined(rows)))
    assert before < 0.9 < 0.97 < after


@pytest.mark.parametrize(
    ("far", "skew", "smoothings"),
    [(0, 0, 1), (0.4, 0, 4), (1, 0, 8), (1, 0.3, 6), (1, 1, 2), (0, 1, 1)],
)
def test_teacher_matches_the_dense_formula(far, skew, smoothings, monkeypatch):
    monkeypatch.setattr(teacher_module, "skew_of", lambda *_: skew)
    monkeypatch.setattr(teacher_module, "rarity", lambda *_: None)  # an even first guess
    sizes = [Description([unit_rows(64, 9)], [unit_rows(64, 9)], unit_rows(64, 5)) for _ in "ab"]
    teacher = first_teacher(sizes, far)
    parts = [each.inner() for each in sizes] + [each.outer() for each in sizes]
    says = far / 2, far / 2, 0.2 * (1 - far), 0.8 * (1 - far)
    mixed = [say**0.5 * metric.principal(x) for say, x in zip(says, parts, strict=True) if say]
    dense = metric.refined(torch.cat(mixed, 1)).numpy()
    links = np.eye(64)[graph.nearest(torch.from_numpy(dense), 3, discount_hubs=True)].sum(1)
    rounds = [dense]
    for _ in range(8):
        rounds.append(normalize(((links + links.T) / 2 + np.eye(64)) @ rounds[-1]))
    dense, crowds = (normalize(x - x.mean(0)) for x in (rounds[smoothings], rounds[8]))
    weights = 1 / np.exp((crowds @ crowds.T - 1) / 0.2).sum(1)
    sharp = np.clip((weights / np.quantile(weights, 0.85, method="nearest")) ** 3, 1 / 32, 1)
    weights = (1 - skew) * weights / weights.sum() + skew * sharp / sharp.sum()
    np.testing.assert_allclose(teacher.weights, weights)
    dense = normalize(dense - np.average(dense, 0, weights))
    similarity = dense @ dense.T
    np.testing.assert_allclose(teacher.vectors @ teacher.vectors.T, similarity, atol=1e-10)
    assert teacher.partners[:, 0].tolist() == list(range(64))
    chosen = np.take_along_axis(similarity, teacher.partners.numpy(), 1)
    np.testing.assert_allclose(chosen, -np.sort(-similarity)[:, :9], atol=1e-10)


def test_agreement_falls_as_features_forget():
    source = F.normalize(clustered(16))
    pairs = guard.sure_pairs(source, source)
    links = adjacency(source, 3)
    expected = [[i, j] for i, j in enumerate(adjacency(source, 1).argmax(1)) if links[j, i]]
    assert pairs.tolist() == expected
    noise = unit_rows(90, 16)
    found = [guard.agreement(F.normalize(source + level * noise), pairs) for level in (0, 1, 100)]
    assert found[0] == 1 > found[1] > 0.25 > found[2]
    for collapsed in torch.zeros(90, 16), torch.full((90, 16), torch.nan):
        assert guard.agreement(collapsed, pairs) == 0


def test_neighbor_loss_matches_scipy():
    features, teacher = torch.randn(10, 4, dtype=torch.float64) + 3, unit_rows(10, 6)
    student = normalize(features - features.mean(0))
    targets = softmax(off_diagonal((teacher @ teacher.T).numpy()) / 0.1, 1)
    expected = -(targets * log_softmax(off_diagonal(student @ student.T) / 0.2, 1)).sum(1).mean()
    assert neighbor_loss(features, neighbor_targets(teacher, 0.1)).item() == pytest.approx(expected)


def test_nt_xent_matches_the_papers_formula():
    projections = torch.randn(6, 4, dtype=torch.float64)
    scores = np.exp(normalize(projections) @ normalize(projections).T / 0.5)
    terms = [scores[i, (i + 3) % 6] / (scores[i].sum() - scores[i, i]) for i in range(6)]
    assert nt_xent(projections, 0.5).item() == pytest.approx(-np.log(terms).mean())


def test_losses_survive_half_precision_and_zero_features():
    features = torch.zeros(4, 3, dtype=torch.float16)
    for loss in (
        nt_xent(features, 0.07),
        neighbor_loss(features, neighbor_targets(torch.eye(4), 0.1)),
    ):
        assert loss.dtype == torch.float32
        assert loss.item() == pytest.approx(np.log(3))
