"""Full-size networks, compiled once each, match PyTorch in f16 at several shapes."""

import pytest

from tests.support.gpu import check_on_gpu, needs_gpu
from tests.support.networks import NETWORKS, network


@needs_gpu
@pytest.mark.parametrize("name", NETWORKS)
def test_network_matches_pytorch(name, shared_daemon, tmp_path):
    check_on_gpu(network(name), shared_daemon, tmp_path)
