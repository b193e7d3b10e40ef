import numpy as np
import pandas as pd
import pytest

from qcontrol.forecasting.forecaster import Forecast, forecast_demand
from qcontrol.readers.options import SalesReadOptions
from qcontrol.readers.sales.history import read_history


def sample_poisson(mean, size=200, seed=0):
    return np.random.default_rng(seed).poisson(mean, size)


def forecast_daily_sales(horizon, forecast_length, **sales) -> Forecast:
    table = pd.DataFrame(sales)
    table.insert(0, "date", pd.date_range("2024-01-01", periods=len(table)))
    history = read_history(table, SalesReadOptions(quantity="*"))
    return forecast_demand(history, horizon, forecast_length)


def forecast_in_pool(dates, pool_mean, **item_means):
    """Forecast some items together with 200 others whose mean demand is `pool_mean`."""
    rng = np.random.default_rng(0)
    means = item_means | {f"other {number}": pool_mean for number in range(200)}
    sales = {name: rng.poisson(mean, len(dates)) for name, mean in means.items()}
    history = read_history(pd.DataFrame({"date": dates, **sales}), SalesReadOptions())
    return dict(zip(history.labels, forecast_demand(history, 3, 14).means, strict=True))


def test_forecast_demand_follows_weekdays_and_level_shift():
    factors = np.resize([1, 1, 1, 1, 1, 3, 0.5], 210)
    sales = sample_poisson(factors * np.repeat([10, 30], [170, 40]), 210)
    forecast = forecast_daily_sales(2, 7, a=sales)
    np.testing.assert_allclose(forecast.means[0], 30 * factors[:7], rtol=0.25)


def test_forecast_demand_pools_yearly_seasonality():
    rates = np.where(np.arange(150) % 52 == 46, 6.0, 2.0)
    sales = pd.DataFrame(sample_poisson(rates[:, None], (150, 80))).add_prefix("item ")
    sales.index = pd.date_range("2021-01-04", periods=150, freq="7D")
    forecast = forecast_demand(read_history(sales, SalesReadOptions()), 2, 2)
    np.testing.assert_allclose(forecast.means.mean(axis=0), [6, 2], rtol=0.2)


def test_forecast_demand_separates_item_that_contradicts_pool():
    weeks = pd.date_range(end="2024-11-25", periods=156, freq="W-MON")
    means = forecast_in_pool(weeks, np.where(weeks.month == 12, 200, 50), constant=100)
    assert (means["constant"][2], means["other 0"][2]) == pytest.approx((100, 200), rel=0.1)
    days = pd.date_range("2024-01-01", periods=140)
    means = forecast_in_pool(days, 50, decreased=np.repeat([100, 10], [119, 21]))
    assert means["decreased"][0] == pytest.approx(10, rel=0.3)


def test_forecast_demand_keeps_item_weekday_factors_after_level_shift():
    days = pd.date_range("2024-01-01", periods=364)
    pool_mean = 50 * np.resize([1, 1, 1, 1, 1, 1.6, 1], 364)
    means = forecast_in_pool(days, pool_mean, increased=np.repeat([10, 100], [343, 21]))
    np.testing.assert_allclose(means["increased"], 100, rtol=0.12)


@pytest.mark.parametrize("day_count", [680, 1090])
def test_forecast_demand_repeats_yearly_peak_in_daily_sales(day_count):
    days = pd.date_range(end="2024-11-25", periods=day_count)
    assert forecast_in_pool(days, np.where(days.month == 12, 30, 10))["other 0"][-1] > 20


def test_forecast_demand_stays_near_mean_after_lump():
    sales = np.isin(np.arange(200), [20, 45, 90, 110, 150, 199]) * 200
    assert forecast_daily_sales(2, 7, a=sales).means.mean() < 1.3 * sales.mean()


def test_compute_variance_scales_with_fractional_units():
    tonnes = np.random.default_rng(0).gamma(25, 0.0001, 200)
    others = {f"item {seed}": sample_poisson(5, seed=seed) for seed in range(25)}
    forecast = forecast_daily_sales(1, 1, a=tonnes, **others)
    assert forecast.compute_variance(0, tonnes.mean(), 1) < (2 * tonnes.std()) ** 2
