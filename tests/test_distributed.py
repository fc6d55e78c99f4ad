import pytest

from .common import ON_GPU, output_of


def test_two_ranks_on_a_cold_cache(tmp_path):
    environment = {"GLOO_SOCKET_IFNAME": "lo", "TRITON_CACHE_DIR": str(tmp_path / "cache")}
    passed = set(output_of("-m", "tests.ranks", str(tmp_path), **environment).split())
    assert passed >= {"ddp", "fused"} | ({"sync_batch_norm", "fsdp"} if ON_GPU else set())


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_share_statistics(ranks, tmp_path):
    output = output_of("-m", "tests.sharing", str(tmp_path), str(ranks), GLOO_SOCKET_IFNAME="lo")
    assert output.count("passed") == ranks
