"""Every Python example in the manual runs. Without a GPU, "cuda" in them reads as "cpu"."""

import importlib.util
import re

import pytest
import torch

from .common import DEVICE, ON_GPU, ROOT, import_monai, usage

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


def small_pipeline(name, **options):
    import diffusers

    unet = diffusers.UNet2DModel(
        4, block_out_channels=(4,), down_block_types=["DownBlock2D"], up_block_types=["UpBlock2D"],
        layers_per_block=1, norm_num_groups=2, attention_head_dim=4,
    )  # fmt: skip
    return diffusers.DDPMPipeline(unet.to(options["torch_dtype"]), diffusers.DDPMScheduler())


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, monkeypatch):
    import normops

    code = EXAMPLES[name].replace('"cuda"', f'"{DEVICE}"')
    if "diffusers" in code and not importlib.util.find_spec("diffusers"):
        pytest.skip("needs diffusers")
    if "from_pretrained" in code:
        monkeypatch.setattr("diffusers.DiffusionPipeline.from_pretrained", small_pipeline)
    if "monai" in code:
        import_monai()
    if not ON_GPU:  # The interpreter is slow.
        code = code.replace("96, 96, 96", "4, 4, 4").replace("(16, 32, 64), (2, 2)", "(2, 4), (2,)")
    if "normops" not in torch.compiler.list_backends():  # the package is not installed
        from normops.compiler import backend

        torch._dynamo.register_backend(backend, "normops")
    if not ON_GPU:
        code = re.sub(r"normops\.(enabled?)\(", r'normops.\1(device="cpu", ', code)
        normops.enable(device="cpu", ops=[])
    exec(code, {})
    assert any(forward for forward, _, _ in usage().values())


def test_links_resolve():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#]+)[^)]*\)", page.read_text()):
            assert target.startswith("http") or (page.parent / target).exists(), (page.name, target)
