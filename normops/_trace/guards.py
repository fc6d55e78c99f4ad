"""Write the function that tests whether a trace fits a call, and fetches the graph's inputs.

A large model has thousands of guards, and every call tests them all. They are compiled into one
function without loops, because a table of them would take longer than the host time that fusion
saves. The function reaches the model through its arguments, so it keeps no module or tensor alive.
"""

import types
from collections.abc import Callable
from typing import Any

from .. import _compat
from .values import MISSING, is_same

ARGUMENTS = "module", "args", "kwargs"


class Guards:
    """A variable is the name of a local or a global of the function that is being written."""

    def __init__(self) -> None:
        self.lines: dict[str, None] = {}  # an ordered set
        self.scope: dict[str, Any] = _compat.symbolic_functions()
        self.scope |= {"MISSING": MISSING, "is_same": is_same}
        self.paths: dict[str, str] = {}  # how each variable is reached; the same in every trace
        self._variables: dict[str, str] = {}  # by expression

    def constant(self, value: Any) -> str:
        """Return an expression for this very object."""
        if value is None or type(value) in (str, int, bool):
            return repr(value)
        self.scope[name := f"k{id(value):x}"] = value
        return name

    def let(self, template: str, *variables: str) -> str:
        """Return a variable that holds the expression's value."""
        expression = template.format(*variables)
        if expression not in self._variables:
            name = self._variables[expression] = f"v{len(self._variables)}"
            self.paths[name] = template.format(*(self.paths.get(v, v) for v in variables))
            self.lines[f"{name} = {expression}"] = None
        return self._variables[expression]

    def define(self, name: str, expression: str) -> None:
        self.lines[f"{name} = {expression}"] = None

    def require(self, condition: str) -> None:
        self.lines[f"if not ({condition}): return"] = None

    def require_same(self, variable: str, value: Any) -> None:
        constant = self.constant(value)
        if value is None or type(value) is bool:
            self.require(f"{variable} is {constant}")
        elif type(value) in (str, int):
            self.require(f"type({variable}) is {type(value).__name__} and {variable} == {constant}")
        else:
            self.require(f"{variable} is {constant} or is_same({variable}, {constant})")

    def source(self, results: list[str]) -> str:
        body = "\n  ".join([*self.lines, f"return [{', '.join(results)}]"])
        # An entry, a slot or a closure's variable may be gone.
        handler = "except (LookupError, AttributeError, ValueError, ArithmeticError): return"
        return f"def guards({', '.join(ARGUMENTS)}):\n try:\n  {body}\n {handler}"

    def compile(self, results: list[str]) -> Callable[..., list[Any] | None]:
        """Return a function of ARGUMENTS that gives the results, or None if a guard fails."""
        constants = compile(self.source(results), "<normops guards>", "exec").co_consts
        (code,) = (each for each in constants if isinstance(each, types.CodeType))
        return types.FunctionType(code, self.scope)
