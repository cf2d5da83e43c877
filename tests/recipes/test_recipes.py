"""The recipes' parts, against dense calculations in NumPy, SciPy and scikit-learn."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.special import log_softmax, softmax
from sklearn.decomposition import PCA
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import kneighbors_graph
from sklearn.preprocessing import normalize

from dnc_ext.models import Description
from dnc_ext.recipes.losses import neighbor_loss, neighbor_targets, nt_xent
from dnc_ext.recipes.neighbors import graph
from dnc_ext.recipes.neighbors.components import components_of
from dnc_ext.recipes.neighbors.kept_share import separation
from dnc_ext.recipes.neighbors.options import well_spread
from dnc_ext.recipes.neighbors.plan import plan_for
from dnc_ext.recipes.neighbors.teacher import refined, views_of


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


def skewed():
    """400 rows of one class and 10 each of ten others, all as widely spread."""
    labels = torch.cat([torch.zeros(400), torch.arange(1, 11).repeat(10)]).long()
    return unit_rows(11, 32)[labels] + 0.3 * unit_rows(500, 32), labels


def test_a_well_spread_choice_holds_the_rare_classes():
    rows, labels = skewed()
    chosen = well_spread(rows, 80)
    assert len(set(chosen)) == 80
    assert (labels[chosen] > 0).sum() > 40  # 16 in a random one
    assert len(well_spread(torch.ones(9, 4), 3)) == 3


def test_separation_matches_sklearns_area_under_the_curve():
    vectors, labels = unit_rows(13, 4), torch.tensor([0, 1, 2] * 4 + [3])
    same, similarity = (
        off_diagonal(x.numpy()) for x in (labels[:, None] == labels, vectors @ vectors.T)
    )
    expected = np.mean([roc_auc_score(same[row], similarity[row]) for row in range(12)])
    assert separation(vectors, labels) == pytest.approx(expected)


def test_principal_components_match_sklearn():
    rows = torch.randn(60, 6) @ torch.randn(6, 40) + 0.01 * torch.randn(60, 40)
    found = components_of([rows], [1.0], 6)
    standard = normalize((rows - found.mean) / found.deviation)
    expected = PCA(6, svd_solver="full").fit_transform(standard)
    np.testing.assert_allclose(found.values @ found.values.T, expected @ expected.T, atol=1e-3)


def test_smoothing_matches_the_dense_graph():
    vectors = unit_rows(40, 5)
    links, expected = adjacency(vectors, 4), vectors.numpy()
    for _ in range(3):
        expected = normalize(((links + links.T) / 2 + np.eye(40)) @ expected)
    np.testing.assert_allclose(graph.smoothed(vectors, graph.nearest(vectors, 4), 3), expected)


def test_refining_quiets_what_varies_within_every_class():
    labels = torch.arange(360) % 6
    kinds = torch.eye(6)[labels] + 0.1 * unit_rows(360, 6).float()
    rows = torch.cat([kinds, 0.7 * torch.randn(360, 4)], 1)
    before, after = (separation(x, labels) for x in (F.normalize(rows), refined(rows)))
    assert before < 0.9 < 0.97 < after


def purity(description, second, labels):
    """The share of the teacher's nearest neighbours that are of an image's own class."""
    plan = plan_for(views := views_of(description), views_of(second))
    neighbors = graph.nearest(plan.teacher(views), 8)
    return (labels[neighbors] == labels[:, None]).float().mean()


@pytest.mark.parametrize("knowing", ["output", "inner", "second"])
def test_the_teacher_follows_whichever_description_knows_the_classes(knowing):
    labels = torch.arange(300) % 10

    def part(name):
        return torch.randn(300, 32) + (name == knowing) * 1.2 * torch.randn(10, 32)[labels]

    own = Description(part("output"), [part("inner") for _ in range(30)])
    assert purity(own, Description(part("second"), []), labels) > 0.95
    assert plan_for(views_of(own)).is_far == (knowing == "inner")


@pytest.mark.parametrize("scale", [1, 1e30])
@pytest.mark.parametrize("classes", [3, 10])
def test_a_second_teacher_of_one_vector_a_class_is_followed(classes, scale):
    labels = torch.arange(600) % classes
    own = (unit_rows(60, 8).repeat_interleave(10, 0) + 0.5 * unit_rows(600, 8)).float()
    second = Description(scale * F.one_hot(labels).float(), [])
    assert purity(Description(own, [own]), second, labels) > 0.95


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
