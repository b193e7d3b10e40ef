import numpy as np
import pandas as pd
import pytest

from qcontrol.readers.options import SalesReadOptions
from qcontrol.readers.sales.history import read_history


@pytest.fixture(scope="session")
def read_sales():
    """Call `read_history` with the options as keywords."""
    return lambda source, **options: read_history(source, SalesReadOptions(**options))


@pytest.fixture(scope="session")
def build_sales():
    """Build a long table of Poisson sales, sorted by item, that starts on a Monday."""

    def build_table(frequency="D", period_count=40, items=("a", "b"), mean=20, seed=0):
        dates = pd.date_range("2021-01-04", periods=period_count, freq=frequency)
        rows = pd.MultiIndex.from_product([items, dates], names=["item", "date"]).to_frame(False)
        sales = np.random.default_rng(seed).poisson(mean, len(rows))
        return rows[["date", "item"]].assign(sales=sales)

    return build_table
