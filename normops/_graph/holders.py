"""Find modules in the objects that hold them, and a module's `forward` inside its wrappers."""

import contextlib
import types
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

MAX_DEPTH = 6


def _parts(holder: Any) -> Iterator[tuple[Any, Any]]:
    """Yield what an object holds, each with its name or its key. This runs none of its code."""
    if isinstance(holder, dict):
        yield from dict.items(holder)
    elif isinstance(holder, list | tuple | set):
        yield from enumerate(holder)
    elif not isinstance(holder, type | types.ModuleType | Tensor):
        yield from getattr(holder, "__dict__", {}).items()
        for name, slot in (each for kind in type(holder).__mro__ for each in vars(kind).items()):
            if isinstance(slot, types.MemberDescriptorType) and not name.startswith("__"):
                with contextlib.suppress(AttributeError):
                    yield name, slot.__get__(holder)


def modules_in(holder: Any) -> dict[nn.Module, str]:
    """Return the outermost modules that the object holds, each with its path."""
    found, seen, level = dict[nn.Module, str](), set[int](), [("", holder)]
    for _ in range(MAX_DEPTH):
        below = []
        for path, each in level:
            if isinstance(each, nn.Module):
                found.setdefault(each, path)
            elif id(each) not in seen:
                seen.add(id(each))
                below += [
                    (f"{path}.{k}".lstrip("."), v) for k, v in _parts(each) if not _is_plain(v)
                ]
        level = below
    return found


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, str | int | float)


def place_of_forward(module: nn.Module) -> tuple[dict[str, Any], str] | None:
    """Return the dict and the key under which a replaced `forward` keeps the class's own.

    Libraries that offload weights replace it with a function that loads them, and then calls that.
    """
    seen, level = {id(module)}, list[Any]([vars(module)])
    for _ in range(MAX_DEPTH):
        below = []
        for holder in level:
            table = holder if type(holder) is dict else getattr(holder, "__dict__", {})
            for key, each in _parts(holder):
                # These two are what a wrapper shows of itself, and not what it calls.
                is_label = key == "__wrapped__" or (key == "forward" and table is vars(module))
                if type(table) is dict and not is_label and holds(table, key, module):
                    return table, key
                if not (isinstance(each, nn.Module) or _is_plain(each) or id(each) in seen):
                    seen.add(id(each))
                    below.append(each)
        level = below
    return None


def holds(table: dict[str, Any], key: str, module: nn.Module) -> bool:
    found = table.get(key)
    is_method = type(found) is types.MethodType and found.__self__ is module
    return is_method and found.__func__ is type(module).forward  # type: ignore[union-attr]
