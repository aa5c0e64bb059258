import pytest

from tests.support.networks import NESTED_CONFIG, NON_NESTED_CONFIG, make_random_network, write_test_model


@pytest.fixture(scope="session", params=[NON_NESTED_CONFIG, NESTED_CONFIG], ids=["non_nested", "nested"])
def network(request):
    return make_random_network(request.param)


@pytest.fixture(scope="session")
def model(network, tmp_path_factory):
    return write_test_model(network, tmp_path_factory.mktemp("models") / "tiny")
