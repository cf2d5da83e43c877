import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog
from sklearn.linear_model import Lasso

from dnc_ext.errors import InputError
from dnc_ext.ops import native
from dnc_ext.ops.lasso import MAX_ATOMS, lasso


def problem(rows, d, m, batch=(), dtype=torch.float32):
    signals = torch.randn(*batch, rows, d, dtype=dtype) / 10
    atoms = torch.nn.functional.normalize(torch.randn(*batch, m, d, dtype=dtype), dim=-1)
    return signals, atoms


def solve(device, signals, atoms, l1, **options):
    return lasso(signals.to(device), atoms.to(device), l1, **options).cpu()


def objective(signals, atoms, codes, l1):
    x, atoms, codes = signals.double(), atoms.double(), codes.double()
    return (x - codes @ atoms).square().sum(-1) / 2 + l1 * codes.abs().sum(-1)


def violation(signals, atoms, codes, l1):
    """How far the codes are from the optimality conditions, which define the solution."""
    x, atoms, codes = signals.double(), atoms.double(), codes.double()
    pull = (x - codes @ atoms) @ atoms.mT
    return torch.where(codes == 0, pull.abs() - l1, (pull - l1 * codes.sign()).abs()).max()


@pytest.mark.parametrize(("d", "m"), [(9, 6), (9, 12), (25, 17), (49, 64)])
def test_matches_scikit_learn(device, d, m):
    signals, atoms = problem(20, d, m)
    atoms *= torch.linspace(0.5, 2, m)[:, None]
    peer = Lasso(alpha=0.02 / d, fit_intercept=False, tol=1e-12, max_iter=100_000)
    expected = torch.from_numpy(peer.fit(atoms.T.double(), signals.T.double()).coef_)
    codes = solve(device, signals, atoms, 0.02)
    torch.testing.assert_close(codes.double(), expected, atol=2e-4, rtol=0)
    torch.testing.assert_close(
        objective(signals, atoms, codes, 0.02),
        objective(signals, atoms, expected, 0.02),
        atol=0,
        rtol=1e-6,
    )


@pytest.mark.parametrize(("dtype", "atol"), [(torch.float32, 1e-5), (torch.float64, 1e-13)])
@pytest.mark.parametrize(
    ("rows", "d", "m"), [(1, 1, 1), (131, 9, 12), (65, 4, 33), (35, 130, MAX_ATOMS)]
)
def test_takes_the_same_steps_as_the_float64_reference(
    device, monkeypatch, rows, d, m, dtype, atol
):
    signals, atoms = problem(rows, d, m, batch=(2,), dtype=dtype)
    codes = solve(device, signals, atoms, 0.01, tolerance=0, max_sweeps=8)
    monkeypatch.setattr(native, "available", lambda device: False)
    expected = lasso(signals.double(), atoms.double(), 0.01, tolerance=0, max_sweeps=8)
    assert codes.dtype == dtype
    torch.testing.assert_close(codes.double(), expected, atol=atol, rtol=0)


def test_stops_where_the_reference_stops(device, monkeypatch):
    signals, atoms = problem(150, 9, 12, dtype=torch.float64)
    codes = solve(device, signals, atoms, 0.01, tolerance=1e-2)
    assert violation(signals, atoms, codes, 0.01) > 1e-4
    monkeypatch.setattr(native, "available", lambda device: False)
    torch.testing.assert_close(codes, lasso(signals, atoms, 0.01, tolerance=1e-2))


@given(
    rows=st.integers(1, 200),
    d=st.integers(1, 20),
    m=st.integers(1, 40),
    l1=st.floats(0.01, 0.5),
    scale=st.sampled_from([1e-12, 1.0, 1e12]),
)
def test_codes_are_optimal_at_any_scale(rows, d, m, l1, scale):
    torch.manual_seed(rows)
    signals, atoms = problem(rows, d, m)
    codes = lasso(signals * scale, atoms, l1 * scale, max_sweeps=100_000) / scale
    assert violation(signals, atoms, codes, l1) < 1e-5


def test_a_tiny_penalty_finds_the_sparsest_exact_fit(device):
    """As l1 → 0 the lasso becomes basis pursuit, a linear program."""
    signals, atoms = problem(20, 9, 12)
    both = torch.cat([atoms, -atoms]).T.numpy()
    least = sum(linprog([1] * 24, A_eq=both, b_eq=row).fun for row in signals.numpy())
    codes = solve(device, signals, atoms, 1e-6)
    torch.testing.assert_close(codes @ atoms, signals, atol=1e-4, rtol=0)
    assert codes.abs().sum() < 1.03 * least


def test_orthonormal_atoms_give_the_closed_form(device):
    signals, atoms = problem(70, 9, 9)
    atoms = torch.linalg.qr(atoms).Q
    expected = torch.nn.functional.softshrink(signals @ atoms.T, 0.05)
    torch.testing.assert_close(solve(device, signals, atoms, 0.05), expected)


def test_zero_rows_and_zero_or_duplicate_atoms(device):
    signals, atoms = problem(70, 9, 12)
    signals[::3] = 0
    atoms[9] *= 1e-40
    atoms[2], atoms[5], atoms[7] = 0, atoms[4], -atoms[4]
    codes = solve(device, signals, atoms, 0.02)
    assert not codes[::3].any()
    assert not codes[:, [2, 9]].any()
    assert violation(signals, atoms, codes, 0.02) < 1e-5


def test_no_penalty_is_least_squares(device):
    signals, atoms = problem(10, 9, 4)
    torch.testing.assert_close(solve(device, signals, atoms, 0), signals @ atoms.pinverse())


def test_leading_dimensions_broadcast_and_strides_do_not_matter(device):
    signals, atoms = problem(40, 9, 12, batch=(3,))
    strided = signals.mT.contiguous().mT[:, None]
    codes = solve(device, strided, atoms[:2], 0.03)
    assert codes.shape == (3, 2, 40, 12)
    torch.testing.assert_close(codes[2, 1], solve(device, signals[2], atoms[1], 0.03))


def test_no_rows(device):
    assert solve(device, *problem(0, 9, 12), 0.1).shape == (0, 12)
    assert solve(device, *problem(5, 9, 12, batch=(0,)), 0.1).shape == (0, 5, 12)


def test_a_row_depends_on_neither_its_neighbours_nor_the_threads():
    signals, atoms = problem(20_000, 9, 12)
    order, threads = torch.randperm(20_000), torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        expected = lasso(signals, atoms, 0.02)
        torch.set_num_threads(5)
        assert torch.equal(lasso(signals[order], atoms, 0.02), expected[order])
    finally:
        torch.set_num_threads(threads)


def test_half_precision_and_autocast_are_solved_in_float32():
    signals, atoms = (x.bfloat16() for x in problem(30, 9, 12))
    expected = lasso(signals.float(), atoms.float(), 0.02)
    assert torch.equal(lasso(signals, atoms, 0.02), expected.bfloat16())
    with torch.autocast("cpu"):
        assert torch.equal(lasso(signals.float().requires_grad_(), atoms.float(), 0.02), expected)


@pytest.mark.parametrize(
    ("signals", "atoms", "l1", "message"),
    [
        (torch.ones(9), torch.ones(3, 9), 0.1, r"signals \(9,\)"),
        (torch.ones(2, 8), torch.ones(3, 9), 0.1, r"atoms \(3, 9\)"),
        (torch.ones(2, 2, 9), torch.ones(3, 3, 9), 0.1, "do not broadcast"),
        (torch.ones(2, 9), torch.ones(129, 9), 0.1, "1 to 128 atoms"),
        (torch.ones(2, 9, dtype=torch.int64), torch.ones(3, 9), 0.1, "floating-point"),
        (torch.tensor([[1, torch.nan]]), torch.ones(3, 2), 0.1, "signals hold NaN"),
        (torch.ones(3, 2), torch.tensor([[1, -torch.inf]]), 0.1, "atoms hold NaN or infinite"),
        (torch.ones(2, 9), torch.ones(3, 9, device="meta"), 0.1, "atoms on meta"),
        (torch.ones(2, 9), torch.ones(3, 9), -1, "l1 must be"),
        (torch.ones(2, 9), torch.ones(3, 9), torch.nan, "l1 must be"),
    ],
)
def test_bad_input_is_refused(signals, atoms, l1, message):
    with pytest.raises(InputError, match=message):
        lasso(signals, atoms, l1)
