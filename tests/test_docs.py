"""Every Python example in the manual runs. Without a GPU, "cuda" in them reads as "cpu"."""

import importlib.util
import re

import pytest
import torch

from .common import DEVICE, ON_GPU, ROOT, usage

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name):
    import normops

    code = EXAMPLES[name].replace('"cuda"', f'"{DEVICE}"')
    if "diffusers" in code and not importlib.util.find_spec("diffusers"):
        pytest.skip("needs diffusers")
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
