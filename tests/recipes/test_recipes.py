"""The recipes' parts, against dense calculations in NumPy, SciPy and scikit-learn."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.special import log_softmax, softmax
from sklearn.decomposition import PCA
from sklearn.neighbors import kneighbors_graph
from sklearn.preprocessing import normalize

from dnc_ext.recipes.losses import neighbor_loss, neighbor_targets, nt_xent
from dnc_ext.recipes.neighbors import graph, guard
from dnc_ext.recipes.neighbors import teacher as teacher_module
from dnc_ext.recipes.neighbors.describe import Description
from dnc_ext.recipes.neighbors.judge import judge
from dnc_ext.recipes.neighbors.teacher import build_teacher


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


def test_judge_is_far_only_when_inner_layers_know_better():
    def views(inner, output):
        """What is clustered stays so in the mirror; the rest is drawn again."""
        return [
            Description(
                [unit_rows(90, 32) if inner is None else inner] * 3,
                [],
                unit_rows(90, 16) if output is None else output,
            )
            for _ in range(2)
        ]

    far, near = judge(*views(clustered(32), None)), judge(*views(None, clustered(16)))
    assert (far.far, near.far, near.stability) == (1, 0, 1)
    assert far.stability < 0.2
    no_inner_layer = Description([], [], clustered(16))
    assert judge(no_inner_layer, no_inner_layer).far == 0
    assert judge(*(view.subset(slice(7)) for view in views(clustered(32), None))).far == 0


def test_whitening_matches_sklearn_pca(monkeypatch):
    monkeypatch.setattr(teacher_module, "COMPONENTS", 6)
    rows = torch.randn(80, 40, dtype=torch.float64) * 0.7 ** torch.arange(40)
    pca = PCA(6, svd_solver="full")
    expected = normalize(pca.fit_transform(rows) / pca.singular_values_**0.5)
    found = teacher_module.whiten(rows)
    np.testing.assert_allclose(found @ found.T, expected @ expected.T, atol=1e-6)


@pytest.mark.parametrize("far", [0, 0.4, 1])
def test_teacher_matches_the_dense_formula(far):
    description = Description([unit_rows(64, 9)], [unit_rows(64, 9)], unit_rows(64, 5))
    teacher = build_teacher(description, far)
    inner = teacher_module.whiten(description.inner())
    dense = np.hstack([far**0.5 * inner, (1 - far) ** 0.5 * description.outer()])
    links = np.eye(64)[graph.nearest(torch.from_numpy(dense), 3, discount_hubs=True)].sum(1)
    for _ in range(round(8 * far)):
        dense = normalize(((links + links.T) / 2 + np.eye(64)) @ dense)
    dense = normalize(dense - dense.mean(0))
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
    assert neighbor_loss(features, neighbor_targets(teacher)).item() == pytest.approx(expected)


def test_nt_xent_matches_the_papers_formula():
    projections = torch.randn(6, 4, dtype=torch.float64)
    scores = np.exp(normalize(projections) @ normalize(projections).T / 0.5)
    terms = [scores[i, (i + 3) % 6] / (scores[i].sum() - scores[i, i]) for i in range(6)]
    assert nt_xent(projections, 0.5).item() == pytest.approx(-np.log(terms).mean())


def test_losses_survive_half_precision_and_zero_features():
    features = torch.zeros(4, 3, dtype=torch.float16)
    for loss in nt_xent(features, 0.07), neighbor_loss(features, neighbor_targets(torch.eye(4))):
        assert loss.dtype == torch.float32
        assert loss.item() == pytest.approx(np.log(3))
