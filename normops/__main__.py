"""The command line: check an installation, or run an unedited program with normops on."""

import argparse
import contextlib
import os
import runpy
import sys
from collections.abc import Sequence

import torch
from torch import nn

import normops
from normops import _check
from normops._graph.fuse import install
from normops._runtime.device import is_interpreted


def parser() -> argparse.ArgumentParser:
    about = "Without a command, train a small model with and without normops, and compare."
    main = argparse.ArgumentParser("python -m normops", description=about)
    main.add_argument("--version", action="version", version=normops.__version__)
    about = "run a program with normops enabled, and with the models that it builds fused"
    run = main.add_subparsers(dest="command").add_parser(
        "run",
        help=about,
        description=about,
        usage="%(prog)s [--explain] (script | -m module) [args ...]",
    )
    run.add_argument("--explain", action="store_true", help="print explain()'s report at exit")
    run.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does"
    )
    run.add_argument("script", nargs=argparse.REMAINDER, help="a script, and its own arguments")
    run.set_defaults(error=run.error)
    return main


def _fuse_both(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Every module is registered with its parent, except the outermost, which has children."""
    install(parent, picks=True, has_children=True)
    if child is not None:
        install(child, picks=True)


def run(target: Sequence[str], is_module: bool, explains: bool) -> None:
    normops.enable(device="cpu" if is_interpreted() and not torch.cuda.device_count() else "cuda")
    nn.modules.module.register_module_module_registration_hook(_fuse_both)
    sys.argv[:], report = target, None
    try:
        with normops.explain() if explains else contextlib.nullcontext() as report:
            if is_module:
                runpy.run_module(target[0], run_name="__main__", alter_sys=True)
            else:
                sys.path[0] = os.path.dirname(os.path.realpath(target[0]))
                runpy.run_path(target[0], run_name="__main__")
    finally:
        if report and os.environ.get("RANK", "0") == "0":
            print(report, file=sys.stderr)


def main() -> int:
    args = parser().parse_args()
    if not args.command:
        return _check.main()
    # A "--" among the module's own arguments ends the first list.
    target = args.script if args.module is None else args.module + args.script
    if not target:
        args.error("name a script, or a module after -m")
    if args.module is None and not os.path.exists(target[0]):
        args.error(f"there is no file {target[0]!r}")
    run(target, args.module is not None, args.explain)
    return 0


if __name__ == "__main__":
    sys.exit(main())
