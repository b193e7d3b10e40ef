import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from plants import Axis
from qcontrol import Discretizer, InputError


def test_index_assigns_edges_to_upper_bucket_and_clips():
    assert Discretizer.uniform(0, 1, 4).index([-0.1, 0, 0.5, 1]).tolist() == [0, 0, 2, 3]


def test_index_resolves_buckets_of_tiny_range():
    grid = Discretizer.uniform(0, 1e-8, 4)
    assert grid.index(np.linspace(0, 1e-8, 5)).tolist() == [0, 1, 2, 3, 3]


def test_index_clips_and_counts_each_axis_independently():
    grid = Discretizer.uniform(low=[-1, -5], high=[1, 5], bins=[9, 7])
    assert grid.index([0.3, 99.0]) == 5 * 7 + 6
    assert grid.index([[-np.inf, 0], [1, 5]]).tolist() == [3, 62]
    assert grid.clips.tolist() == [[1, 0], [0, 1]]


def test_index_names_axis_on_nan():
    with pytest.raises(InputError, match="'rate'"):
        Discretizer.uniform([0, 0], 1, 3, names=["error", "rate"]).index([0.5, np.nan])


@pytest.mark.parametrize("bound", [np.inf, np.finfo(np.float32).max, np.nan])
def test_uniform_rejects_unbounded_axis(bound):
    with pytest.raises(InputError, match="'speed' is unbounded"):
        Discretizer.uniform([0, 0], [1, bound], 3, names=["position", "speed"])


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: Discretizer.uniform(1, 1, 3), "strictly increasing"),
        (lambda: Discretizer.uniform(0, 1, 0), "at least 1"),
        (lambda: Discretizer.uniform(0, 1, 2.5), "must be an integer"),
        (lambda: Discretizer.uniform([0, 0], [1, 1, 1], 2), "one value per axis"),
        (lambda: Discretizer.uniform([0] * 300, 1, 100), "too large"),
        (lambda: Discretizer.uniform([0, 0], 1, 2).index([1, 2, 3]), "must have 2 values"),
        (lambda: Discretizer.uniform(0, 1, 2).centres(2), "from 0 to 1"),
        (lambda: Discretizer.quantile([1, np.nan], 2), "NaN"),
        (lambda: Discretizer([[0, np.nan, 1]]), "NaN"),
        (lambda: Discretizer.uniform(0, 1, 2).index({"z": 1}), "must be numbers"),
    ],
)
def test_discretizer_rejects_invalid_input(invalid_call, message):
    with pytest.raises(InputError, match=message):
        invalid_call()


def test_logarithmic_edges_are_symmetric_about_zero():
    odd, even = Discretizer.logarithmic(0.01, 1, [5, 6]).edges
    assert odd == pytest.approx([-1, -0.1, -0.01, 0.01, 0.1, 1])
    assert even == pytest.approx([-1, -0.1, -0.01, 0, 0.01, 0.1, 1])


def test_quantile_equalizes_counts_and_merges_ties():
    data = pd.DataFrame({"skewed": np.arange(1000.0) ** 3, "flat": 7.0})
    grid = Discretizer.quantile(data, 4)
    assert (grid.names, grid.shape) == (("skewed", "flat"), (4, 1))
    assert np.bincount(grid.index(data)).tolist() == [250] * 4


def test_quantile_gives_frequent_value_one_bucket():
    data = np.array([0] * 900 + list(range(1, 101)))
    for sign in (1, -1):
        counts = np.bincount(Discretizer.quantile(sign * data, 5).index(sign * data))
        assert counts[::sign].tolist() == [900, 25, 25, 25, 25]


@given(st.lists(st.integers(0, 30), min_size=2, max_size=60), st.integers(1, 12))
def test_quantile_separates_few_distinct_values(data, bins):
    assert Discretizer.quantile(data, bins).size <= bins
    distinct_count = len(set(data))
    grid = Discretizer.quantile(data, max(bins, distinct_count))
    assert len(set(grid.index(data))) == distinct_count


def test_index_assigns_decimal_edges_to_upper_bucket():
    grid = Discretizer.uniform(-1, 1, 20)
    assert grid.index(np.arange(-10, 10) / 10).tolist() == list(range(20))
    assert grid.index(np.linspace(-1, 1, 21)[:-1]).tolist() == list(range(20))


def test_index_reads_mapping_by_axis_name():
    grid = Discretizer.uniform([0, 0], 1, 2, names=["x", "y"])
    assert grid.index({"y": 0.9, "x": 0.1}) == 1
    assert grid.index(pd.DataFrame({"y": [0.9], "x": [0.1]})).tolist() == [1]


def test_centres_round_trip_for_long_column_vector():
    grid, states = Discretizer.uniform([0, 0], 1, 100), np.arange(10_000)[:, np.newaxis]
    assert (grid.index(grid.centres(states)) == states).all()


def test_over_gives_integer_axis_one_bucket_per_value():
    grid = Discretizer.over([Axis("stock", -2, 3, whole=True), Axis("level", 0, 1)], bins=2)
    assert grid.shape == (6, 2)
    assert grid.index([[-9, 0], [-2, 0], [0, 1], [3, 1], [np.inf, 1]]).tolist() == [0, 0, 5, 11, 11]


@given(
    edges=st.lists(st.floats(-1e6, 1e6), min_size=2, max_size=80, unique=True).map(sorted),
    values=st.lists(st.floats(allow_nan=False), min_size=2, max_size=20),
)
def test_index_matches_searchsorted(edges, values):
    values = values + edges
    expected = np.searchsorted(edges[1:-1], values, side="right")
    assert Discretizer([edges]).index(values).tolist() == expected.tolist()


@given(bins=st.lists(st.integers(1, 40), min_size=1, max_size=3))
def test_centres_bounds_and_saved_grid_round_trip(bins):
    grid = Discretizer.logarithmic(0.1, 30, bins)
    assert (grid.index(grid.centres()) == np.arange(grid.size)).all()
    assert (grid.index(grid.bounds()[0]) == np.arange(grid.size)).all()
    assert Discretizer.from_saved(grid.to_saved()) == grid
