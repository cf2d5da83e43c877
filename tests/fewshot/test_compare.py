import json
from itertools import product

import numpy as np
import pytest
from scipy import stats

from dnc_ext.errors import InputError
from dnc_ext.fewshot import wilcoxon

# FRN's gains from TDM, in the supplement of its paper.
PUBLISHED = """1.15 .56 .20 .38 .82 .41 1.09 .53 1.31 1.56 1.99 1.56 .10 −.54 5.03 2.87 2.15 .49
    4.45 1.27"""


def test_published_differences(dnc, tmp_path):
    (tmp_path / "gains.csv").write_text("\n".join(PUBLISHED.split()), encoding="utf-8")
    out = dnc("compare", tmp_path / "gains.csv").out
    assert "W+ = 203, W- = 7\np = 1.812e-5 " in out
    assert "Significant at the Bonferroni threshold of 0.0025" in out
    found = json.loads(dnc("compare", tmp_path / "gains.csv", "--tests", 4, "--json").out)
    assert (found["p"], found["threshold"]) == (19 / 2**20, 0.0125)


@pytest.mark.parametrize("seed", range(4))
def test_equals_scipy_without_ties_and_enumeration_with_them(seed):
    values = np.random.default_rng(seed).normal(0.3, 1, 40)
    expected = stats.wilcoxon(values, alternative="greater", method="exact")
    assert wilcoxon(values).p == pytest.approx(expected.pvalue)
    tied = values[:11].round()
    kept = tied[tied != 0]
    ranks = stats.rankdata(abs(kept))
    sums = np.array(list(product([0, 1], repeat=len(kept)))) @ ranks
    assert wilcoxon(tied).p == (sums >= ranks[kept > 0].sum()).mean()


def test_rounding_makes_no_difference_and_breaks_no_tie():
    assert wilcoxon([0.1 + 0.2 - 0.3, 0.1 + 0.2, -0.3]) == wilcoxon([0, 1, -1])
    assert (wilcoxon([0, 0]).p, wilcoxon([1] * 6).p) == (1, 1 / 64)


@pytest.mark.parametrize(
    ("values", "options"),
    [([], {}), ([1] * 1001, {}), ([np.nan], {}), ([1], {"tests": 0}), ([1], {"alpha": 5})],
)
def test_refusals(values, options):
    with pytest.raises(InputError):
        wilcoxon(values, **options)


def test_columns_of_a_table_as_a_spreadsheet_saves_it(dnc, tmp_path):
    text = 'data,shots, frn ,frn+tdm\r\n"a, b",1,62.07±.2,67.10 ± .2\r\nc,5,71,70,\r\n,,,\r\n'
    (tmp_path / "t.csv").write_bytes(text.encode("utf-8-sig"))
    out = dnc("compare", tmp_path / "t.csv", "--baseline", "frn", "--candidate", "frn+tdm").out
    assert "mean difference +2.015\nW+ = 2, W- = 1\np = 0.5 " in out
    assert "Not significant" in out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("gain\n1\nnan", "line 3 of"),
        ("1,15\n0,56", "must have one column 'baseline'"),
        ("baseline;candidate\n1;2", "has '1;2' where a number"),
        ("baseline,candidate\n1,5,2,5", "has 4 cells"),
        ("baseline,candidate\n1", "has '' where a number"),
    ],
)
def test_ambiguous_tables_are_refused(dnc, tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    assert message in dnc("compare", tmp_path / "t.csv", status=1).err
