from expecttest import assert_expected_inline

from .common import output_of


def test_stock_modules_on_a_python_backend():
    """In a subprocess, because a process can have only one such backend and never loses it."""
    output = output_of("-m", "tests.toy_backend", TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    assert_expected_inline(
        output,
        """\
group_norm OpStats(forward=1, backward=1, fallbacks={})
batch_norm OpStats(forward=1, backward=1, fallbacks={})
instance_norm OpStats(forward=1, backward=1, fallbacks={})
sync_batch_norm OpStats(forward=1, backward=0, fallbacks={})
channel_norm OpStats(forward=0, backward=0, fallbacks={})
gather OpStats(forward=0, backward=0, fallbacks={})
""",
    )
