"""Time a model's first step with an empty cache of kernels."""

import argparse
import os
import tempfile
import time

from . import models


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=models.STEPS)
    parser.add_argument("mode", choices=models.MODES)
    options = parser.parse_args()
    step = models.STEPS[options.step]
    model, x = models.prepare(step)
    run = models.runner(step, model, x)
    run(model).cpu()  # PyTorch's own start-up is not ours to count.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        os.environ["TRITON_CACHE_DIR"] = cache
        scope, function = models.variant(options.mode, model)
        start = time.perf_counter()
        with scope():
            run(function).cpu()
        print(f"{options.step}, {options.mode}: {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
