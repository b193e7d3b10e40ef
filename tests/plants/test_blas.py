import numpy as np
import pytest
from scipy import optimize

from plants import blas


@pytest.fixture
def get_thread_counts():
    libraries = blas._find_blas_libraries()
    if not len(libraries):
        pytest.skip("needs a BLAS library whose thread count can be set")
    with libraries.limit(limits=2):
        yield lambda: {library["num_threads"] for library in libraries.info()}


def test_limit_blas_threads_restores_count_after_last_overlapping_limit(get_thread_counts):
    first, second = blas.limit_blas_threads(), blas.limit_blas_threads()
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert get_thread_counts() == {1}
    assert get_thread_counts() == {2}


def test_limit_blas_threads_makes_slsqp_independent_of_thread_count(request):
    @blas.limit_blas_threads()
    def minimize_rosenbrock():
        constraint = {"type": "ineq", "fun": lambda point: 2 - point @ point}
        start = [0.1, 0.2, 0.3, 0.4]
        return optimize.minimize(optimize.rosen, start, method="SLSQP", constraints=constraint).x

    expected = minimize_rosenbrock()
    request.getfixturevalue("get_thread_counts")
    np.testing.assert_array_equal(minimize_rosenbrock(), expected)
