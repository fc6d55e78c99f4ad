"""Interpret the bytecode of one function call.

The three tables and the methods in upper case are the instructions of Python 3.10 to 3.15. All
others are refused. No exception handler is ever entered: `Frame.handlers` only reports on them.
"""

import dis
import functools
import importlib.util
import inspect
import sys
import types
from collections.abc import Callable
from dis import Instruction
from typing import Any, NamedTuple

from .operators import Operators
from .values import MISSING, Raised, Refusal

PYTHON = sys.version_info[:2]
NEWEST_PYTHON = 3, 15  # A later one may give a known instruction another meaning.

NULL = object()  # CPython's empty stack slot, and the value of an unbound variable
ITERATOR_SLOTS = 2 if PYTHON >= (3, 15) else 1  # An index lies above the iterator.
COMMON_CONSTANTS = (
    AssertionError, NotImplementedError, tuple, all, any, list, set, None, "", True, False, -1,
)  # fmt: skip
CONVERSIONS = None, str, repr, ascii
FUNCTION_PARTS = {1: "__defaults__", 2: "__kwdefaults__", 4: None, 8: "__closure__", 16: None}
# The name in `operator` of each symbol, and of each instruction in Python 3.10.
OPERATORS = {
    "+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod", "**": "pow",
    "@": "matmul", "&": "and_", "|": "or_", "^": "xor", "<<": "lshift", ">>": "rshift",
    "==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge",
}  # fmt: skip
OLD_OPERATORS = {
    "ADD": "+", "SUBTRACT": "-", "MULTIPLY": "*", "TRUE_DIVIDE": "/", "FLOOR_DIVIDE": "//",
    "MODULO": "%", "POWER": "**", "MATRIX_MULTIPLY": "@", "AND": "&", "OR": "|", "XOR": "^",
    "LSHIFT": "<<", "RSHIFT": ">>",
}  # fmt: skip

NO_OPS = "NOP", "RESUME", "PRECALL", "EXTENDED_ARG", "NOT_TAKEN", "COPY_FREE_VARS", "GEN_START"

# Each takes this many values off the stack. Its function gets the tracer and those values, and
# returns the values to push.
FIXED: dict[str, tuple[int, Callable[..., Any]]] = {
    **dict.fromkeys(NO_OPS, (0, lambda t: [])),
    "POP_TOP": (1, lambda t, a: []),
    "PUSH_NULL": (0, lambda t: [NULL]),
    "DUP_TOP": (1, lambda t, a: [a, a]),
    "DUP_TOP_TWO": (2, lambda t, a, b: [a, b, a, b]),
    "ROT_TWO": (2, lambda t, a, b: [b, a]),
    "ROT_THREE": (3, lambda t, a, b, c: [c, a, b]),
    "ROT_FOUR": (4, lambda t, a, b, c, d: [d, a, b, c]),
    "LOAD_ASSERTION_ERROR": (0, lambda t: [AssertionError]),
    "BINARY_SUBSCR": (2, lambda t, a, key: [t.getitem(a, key)]),
    "BINARY_SLICE": (3, lambda t, a, *ends: [t.getitem(a, slice(*ends))]),
    "STORE_SUBSCR": (3, lambda t, item, a, key: t.setitem(a, key, item) or []),
    "STORE_SLICE": (4, lambda t, item, a, *ends: t.setitem(a, slice(*ends), item) or []),
    "DELETE_SUBSCR": (2, lambda t, a, key: [t.invoke(a, "__delitem__", key)][:0]),
    "TO_BOOL": (1, lambda t, a: [t.truth(a)]),
    "UNARY_NOT": (1, lambda t, a: [not t.truth(a)]),
    "UNARY_NEGATIVE": (1, lambda t, a: [t.operate("neg", a)]),
    "UNARY_POSITIVE": (1, lambda t, a: [t.operate("pos", a)]),
    "UNARY_INVERT": (1, lambda t, a: [t.operate("invert", a)]),
    "LIST_TO_TUPLE": (1, lambda t, a: [tuple(a)]),
    "FORMAT_SIMPLE": (1, lambda t, a: [t.call(format, a)]),
    "FORMAT_WITH_SPEC": (2, lambda t, a, spec: [t.call(format, a, spec)]),
    "GET_ITER": (1, lambda t, a: [t.iterate(a), NULL][:ITERATOR_SLOTS]),
    "GET_YIELD_FROM_ITER": (1, lambda t, a: [t.iterate(a)]),
    "END_FOR": (2 if PYTHON == (3, 12) else 1, lambda t, *_: []),
    "POP_ITER": (ITERATOR_SLOTS, lambda t, *_: []),
    "END_SEND": (1 + ITERATOR_SLOTS, lambda t, *values: values[-1:]),
    "RETURN_GENERATOR": (0, lambda t: [None]),
}
# Each makes one value of as many as its argument says.
BUILDERS: dict[str, Callable[[Any, list[Any]], Any]] = {
    "BUILD_TUPLE": lambda t, items: tuple(items),
    "BUILD_LIST": lambda t, items: items,
    "BUILD_SET": lambda t, items: t.call(set, items),
    "BUILD_MAP": lambda t, items: t.as_entries([*zip(items[::2], items[1::2], strict=True)]),
    "BUILD_SLICE": lambda t, items: slice(*items),
    "BUILD_STRING": lambda t, items: "".join(items),
}
# Each takes one value, and passes it to this method of a container further down the stack.
FILLERS = {"LIST_APPEND": "append", "LIST_EXTEND": "extend", "SET_ADD": "add"}


class Program(NamedTuple):
    instructions: list[Instruction]
    numbers: dict[int, int]  # of the instruction at each offset
    handlers: list[frozenset[str]]  # "try" and "with", as they enclose each instruction


@functools.lru_cache(1024)
def _program(code: types.CodeType) -> Program:
    bytecode = dis.Bytecode(code)
    instructions = list(bytecode)
    index = {each.offset: number for number, each in enumerate(instructions)}
    entries = getattr(bytecode, "exception_entries", ())  # Python 3.10 has a stack of blocks.

    @functools.cache
    def around(offset: int) -> frozenset[str]:
        entry = next((each for each in entries if each.start <= offset < each.end), None)
        if entry is None:
            return frozenset()
        first, *rest = (each.opname for each in instructions[index[entry.target] :][:2])
        # The compiler adds handlers of its own, which only tidy the stack.
        kinds = ["with" if rest == ["WITH_EXCEPT_START"] else "try"] * (first == "PUSH_EXC_INFO")
        return around(entry.target).union(kinds)

    for number, each in enumerate(instructions):
        kind, _, name = each.opname.partition("_")
        if kind in ("BINARY", "INPLACE") and name in OLD_OPERATORS:
            symbol = OLD_OPERATORS[name] + "=" * (kind == "INPLACE")
            instructions[number] = each._replace(opname="BINARY_OP", argrepr=symbol)
        elif each.opname == "CALL_INTRINSIC_1":
            instructions[number] = each._replace(opname=each.argrepr.removeprefix("INTRINSIC_"))
        elif each.argrepr == "[]" and each.opname == "BINARY_OP":
            instructions[number] = each._replace(opname="BINARY_SUBSCR")
    return Program(instructions, index, [around(each.offset) for each in instructions])


def _names(op: Instruction) -> tuple[str, ...]:
    return op.argval if isinstance(op.argval, tuple) else (op.argval,)


class Frame:
    def __init__(self, tracer: Operators, function: Any, args: Any, kwargs: Any) -> None:
        self.tracer, self.function = tracer, function
        self.code = code = tracer.field(function, "__code__")
        if PYTHON > NEWEST_PYTHON:
            raise Refusal("this release of normops cannot read this Python's bytecode")
        if code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
            raise Refusal("it calls a coroutine")
        if set(code.co_freevars) & set(code.co_varnames):
            raise Refusal("it has two variables of one name")
        self.program, self.next = _program(code), 0
        self.globals = tracer.field(function, "__globals__")
        self.locals = self._bind(list(args), dict(kwargs))
        if code.co_freevars:
            self.locals |= zip(code.co_freevars, tracer.field(function, "__closure__"), strict=True)
        if PYTHON < (3, 11):
            for name in code.co_cellvars:
                self._make_cell(name)
        self.stack: list[Any] = []
        self.blocks: list[str] = []
        self.keywords: tuple[str, ...] = ()
        self.outcome: tuple[bool, Any] | None = None  # whether it has returned, and the value

    def _bind(self, args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        code, tracer = self.code, self.tracer
        count, names = code.co_argcount, code.co_varnames
        named, rest = (
            names[: count + code.co_kwonlyargcount],
            iter(names[count + code.co_kwonlyargcount :]),
        )
        bound = dict(zip(names[:count], args, strict=False))
        for index, name in enumerate(named):
            if name in bound:
                if name in kwargs and index >= code.co_posonlyargcount:
                    raise Raised(TypeError)
            elif name in kwargs and index >= code.co_posonlyargcount:
                bound[name] = kwargs.pop(name)
            elif index < count:
                bound[name] = tracer.field(self.function, "__defaults__")[index - count]
            else:
                bound[name] = tracer.getitem(tracer.field(self.function, "__kwdefaults__"), name)
        for flag, extra in (
            (inspect.CO_VARARGS, tuple(args[count:])),
            (inspect.CO_VARKEYWORDS, kwargs),
        ):
            if code.co_flags & flag:
                bound[next(rest)] = extra
            elif extra:
                raise Raised(TypeError)
        return bound

    @property
    def handlers(self) -> frozenset[str]:
        return self.program.handlers[self.next - 1].union(self.blocks)

    @property
    def place(self) -> str:
        offset = self.program.instructions[max(self.next - 1, 0)].offset
        lines = (line for start, end, line in self.code.co_lines() if start <= offset < end)
        return f"{self.code.co_filename}:{next(lines, None) or self.code.co_firstlineno}"

    def step(self) -> None:
        op: Any = self.program.instructions[self.next]
        self.next += 1
        if op.opname in FIXED:
            count, function = FIXED[op.opname]
            self.push(*function(self.tracer, *self.take(count)))
        elif op.opname in BUILDERS:
            count = op.arg * (2 if op.opname == "BUILD_MAP" else 1)
            self.push(BUILDERS[op.opname](self.tracer, self.take(count)))
        elif op.opname in FILLERS:
            item, container = self.pop(), self.stack[-op.arg]
            self.tracer.method(type(container), FILLERS[op.opname], container, item)
        elif hasattr(self, op.opname):
            getattr(self, op.opname)(op)
        else:
            raise Refusal(f"it uses the instruction {op.opname}")

    def push(self, *values: Any) -> None:
        self.stack += values

    def pop(self) -> Any:
        return self.stack.pop()

    def take(self, count: int) -> list[Any]:
        start = len(self.stack) - count
        values, self.stack[start:] = self.stack[start:], []
        return values

    # The stack

    def COPY(self, op: Any) -> None:
        self.push(self.stack[-op.arg])

    def SWAP(self, op: Any) -> None:
        self.stack[-1], self.stack[-op.arg] = self.stack[-op.arg], self.stack[-1]

    # Variables

    def LOAD_CONST(self, op: Any) -> None:
        self.push(op.argval)

    LOAD_SMALL_INT = LOAD_CONST

    def LOAD_COMMON_CONSTANT(self, op: Any) -> None:
        self.push(COMMON_CONSTANTS[op.arg])

    def _load(self, name: str) -> None:
        if self.locals.get(name, NULL) is NULL:
            raise Raised(UnboundLocalError)
        self.push(self.locals[name])

    def LOAD_FAST(self, op: Any) -> None:
        for name in _names(op):
            self._load(name)

    LOAD_FAST_CHECK = LOAD_FAST_BORROW = LOAD_CLOSURE = LOAD_FAST
    LOAD_FAST_LOAD_FAST = LOAD_FAST_BORROW_LOAD_FAST_BORROW = LOAD_FAST

    def LOAD_FAST_AND_CLEAR(self, op: Any) -> None:
        self.push(self.locals.pop(op.argval, NULL))

    def STORE_FAST(self, op: Any) -> None:
        for name in _names(op):
            self.locals[name] = self.pop()

    STORE_FAST_STORE_FAST = STORE_FAST

    def STORE_FAST_LOAD_FAST(self, op: Any) -> None:
        self.locals[op.argval[0]] = self.pop()
        self._load(op.argval[1])

    def DELETE_FAST(self, op: Any) -> None:
        self._load(op.argval)
        self.pop()
        del self.locals[op.argval]

    def _make_cell(self, name: str) -> None:
        value = self.locals.get(name, NULL)
        self.locals[name] = types.CellType() if value is NULL else types.CellType(value)

    def MAKE_CELL(self, op: Any) -> None:
        self._make_cell(op.argval)

    def LOAD_DEREF(self, op: Any) -> None:
        self.push(self.tracer.field(self.locals[op.argval], "cell_contents"))

    def STORE_DEREF(self, op: Any) -> None:
        if self.tracer.variable(cell := self.locals[op.argval]):
            raise Refusal(f"it assigns to the enclosing function's {op.argval}")
        cell.cell_contents = self.pop()

    def LOAD_GLOBAL(self, op: Any) -> None:
        if (value := self.tracer.item(self.globals, op.argval)) is MISSING:
            builtins = self.tracer.fixed(self.function.__builtins__)
            if (value := self.tracer.item(builtins, op.argval)) is MISSING:
                raise Raised(NameError)
        self.push(*[NULL] * (PYTHON >= (3, 11) and op.arg & 1), value)

    def IMPORT_NAME(self, op: Any) -> None:
        level, names = self.take(2)
        package = self.tracer.item(self.globals, "__package__") if level else None
        name = importlib.util.resolve_name("." * level + op.argval, package)
        module = self.tracer.imported(name)
        self.push(module if names else self.tracer.imported(name.partition(".")[0]))

    def IMPORT_FROM(self, op: Any) -> None:
        self.push(self.tracer.getattr(self.stack[-1], op.argval))

    # Attributes and items

    def LOAD_ATTR(self, op: Any) -> None:
        is_called = op.opname == "LOAD_METHOD" or (PYTHON >= (3, 12) and op.arg & 1)
        value = self.tracer.getattr(self.pop(), op.argval)
        self.push(*[NULL] * is_called, value)

    LOAD_METHOD = LOAD_ATTR

    def LOAD_SUPER_ATTR(self, op: Any) -> None:
        function, *args = self.take(3)
        value = self.tracer.getattr(self.tracer.call(function, *args), op.argval)
        self.push(*[NULL] * (op.arg & 1), value)

    def STORE_ATTR(self, op: Any) -> None:
        item, value = self.take(2)
        self.tracer.setattr(value, op.argval, item)

    # Operators

    def BINARY_OP(self, op: Any) -> None:
        name, in_place = OPERATORS[op.argrepr.removesuffix("=")], op.argrepr.endswith("=")
        self.push(self.tracer.operate(name, *self.take(2), in_place=in_place))

    def COMPARE_OP(self, op: Any) -> None:
        result = self.tracer.operate(OPERATORS[op.argval], *self.take(2))
        self.push(self.tracer.truth(result) if op.argrepr.startswith("bool") else result)

    def IS_OP(self, op: Any) -> None:
        self.push(self.tracer.is_(*self.take(2)) != bool(op.arg))

    def CONTAINS_OP(self, op: Any) -> None:
        self.push(self.tracer.contains(self.pop(), self.pop()) != bool(op.arg))

    # Containers. Those that these instructions fill are always local.

    def BUILD_CONST_KEY_MAP(self, op: Any) -> None:
        self.push(dict(zip(self.pop(), self.take(op.arg), strict=True)))

    def SET_UPDATE(self, op: Any) -> None:
        keys = self.tracer.call(set, self.pop())
        self.stack[-op.arg].update(keys)

    def MAP_ADD(self, op: Any) -> None:
        key, item = self.take(2)
        self.stack[-op.arg][self.tracer.as_key(key)] = item

    def DICT_UPDATE(self, op: Any) -> None:
        entries = self.tracer.as_entries(self.pop())
        if op.opname == "DICT_MERGE" and entries.keys() & self.stack[-op.arg].keys():
            raise Raised(TypeError)
        self.stack[-op.arg].update(entries)

    DICT_MERGE = DICT_UPDATE

    def UNPACK_SEQUENCE(self, op: Any) -> None:
        if len(items := self.tracer.as_items(self.pop())) != op.arg:
            raise Raised(ValueError)
        self.push(*reversed(items))

    def UNPACK_EX(self, op: Any) -> None:
        items, (after, before) = self.tracer.as_items(self.pop()), divmod(op.arg, 256)
        if (end := len(items) - after) < before:
            raise Raised(ValueError)
        self.push(*reversed([*items[:before], items[before:end], *items[end:]]))

    # Strings

    def FORMAT_VALUE(self, op: Any) -> None:
        spec = self.pop() if op.arg & 4 else ""
        self.CONVERT_VALUE(op)
        self.push(self.tracer.call(format, self.pop(), spec))

    def CONVERT_VALUE(self, op: Any) -> None:
        if conversion := CONVERSIONS[op.arg & 3]:
            self.push(self.tracer.call(conversion, self.pop()))

    # Jumps and loops

    def JUMP_FORWARD(self, op: Any) -> None:
        self.next = self.program.numbers[op.argval]

    JUMP_BACKWARD = JUMP_BACKWARD_NO_INTERRUPT = JUMP_ABSOLUTE = JUMP_FORWARD

    def POP_JUMP_IF_TRUE(self, op: Any) -> None:
        value, test = self.pop(), op.opname.partition("_IF_")[2]
        holds = value is None if "NONE" in test else self.tracer.truth(value)
        if holds == test.startswith(("TRUE", "NONE")):
            self.push(*[value] * test.endswith("OR_POP"))
            self.JUMP_FORWARD(op)

    POP_JUMP_IF_FALSE = POP_JUMP_IF_NONE = POP_JUMP_IF_NOT_NONE = POP_JUMP_IF_TRUE
    POP_JUMP_FORWARD_IF_TRUE = POP_JUMP_FORWARD_IF_FALSE = POP_JUMP_IF_TRUE
    POP_JUMP_FORWARD_IF_NONE = POP_JUMP_FORWARD_IF_NOT_NONE = POP_JUMP_IF_TRUE
    POP_JUMP_BACKWARD_IF_TRUE = POP_JUMP_BACKWARD_IF_FALSE = POP_JUMP_IF_TRUE
    POP_JUMP_BACKWARD_IF_NONE = POP_JUMP_BACKWARD_IF_NOT_NONE = POP_JUMP_IF_TRUE
    JUMP_IF_TRUE_OR_POP = JUMP_IF_FALSE_OR_POP = POP_JUMP_IF_TRUE

    def FOR_ITER(self, op: Any) -> None:
        self.push(item := next(self.stack[-ITERATOR_SLOTS], MISSING))
        if item is MISSING:
            self.take(2 if PYTHON < (3, 12) else 0)
            self.JUMP_FORWARD(op)

    # Calls

    def _call(self, count: int, keywords: tuple[str, ...], op: Any) -> None:
        """The function takes one of the two slots below the arguments, and the other is NULL."""
        slots = 1 if PYTHON < (3, 11) and op.opname != "CALL_METHOD" else 2
        function, *args = (each for each in self.take(slots + count) if each is not NULL)
        if function is super and not args:
            first = self.locals[self.code.co_varnames[0]]
            first = (
                first.cell_contents if self.code.co_varnames[0] in self.code.co_cellvars else first
            )
            args = [self.tracer.field(self.locals["__class__"], "cell_contents"), first]
        split = len(args) - len(keywords)
        kwargs = dict(zip(keywords, args[split:], strict=True))
        self.push(self.tracer.call(function, *args[:split], **kwargs))

    def KW_NAMES(self, op: Any) -> None:
        self.keywords = self.code.co_consts[op.arg]

    def CALL(self, op: Any) -> None:
        keywords, self.keywords = self.keywords, ()
        self._call(op.arg, self.pop() if op.opname.endswith("KW") else keywords, op)

    CALL_METHOD = CALL_KW = CALL_FUNCTION = CALL_FUNCTION_KW = CALL

    def CALL_FUNCTION_EX(self, op: Any) -> None:
        kwargs = self.pop() if PYTHON >= (3, 14) or op.arg & 1 else NULL
        args = self.tracer.as_items(self.pop())
        kwargs = {} if kwargs is NULL else self.tracer.as_entries(kwargs)
        self.push(*args, *kwargs.values())
        self._call(len(args) + len(kwargs), tuple(kwargs), op)

    def _function(self, code: types.CodeType, parts: dict[Any, Any]) -> Any:
        """The function is a local object, which only the tracer calls."""
        # Until it gets its closure, a function needs stand-ins for the cells.
        closure = parts.get("__closure__") or tuple(types.CellType() for _ in code.co_freevars)
        function = types.FunctionType(code, self.globals, None, parts.get("__defaults__"), closure)
        function.__kwdefaults__ = parts.get("__kwdefaults__")
        return function

    def MAKE_FUNCTION(self, op: Any) -> None:
        code = self.take(2 if PYTHON < (3, 11) else 1)[0]
        names = [name for flag, name in FUNCTION_PARTS.items() if flag & (op.arg or 0)]
        self.push(self._function(code, dict(zip(names, self.take(len(names)), strict=True))))

    def SET_FUNCTION_ATTRIBUTE(self, op: Any) -> None:
        part, function = self.take(2)
        parts = {name: getattr(function, name) for name in FUNCTION_PARTS.values() if name}
        self.push(self._function(function.__code__, parts | {FUNCTION_PARTS[op.arg]: part}))  # type: ignore[dict-item]

    # Leaving the frame

    def RETURN_VALUE(self, _: Any) -> None:
        self.outcome = True, self.pop()

    def RETURN_CONST(self, op: Any) -> None:
        self.outcome = True, op.argval

    def RAISE_VARARGS(self, op: Any) -> None:
        error = self.take(op.arg)[0] if op.arg else RuntimeError
        raise (
            error
            if type(error) is Raised
            else Raised(error if isinstance(error, type) else Exception)
        )

    def YIELD_VALUE(self, _: Any) -> None:
        if self.handlers:  # They would run when the generator is collected.
            raise Refusal("it yields inside a try or a with")
        self.outcome = False, self.pop()
        self.push(None)

    def SEND(self, op: Any) -> None:
        self.pop()
        try:
            self.push(next(self.stack[-ITERATOR_SLOTS]))
        except StopIteration as stop:
            self.take(1 if PYTHON < (3, 12) else 0)
            self.push(stop.value)
            if op.opname == "SEND":
                self.JUMP_FORWARD(op)
        else:
            if op.opname == "YIELD_FROM":
                self.YIELD_VALUE(op)
                self.next -= 1

    YIELD_FROM = SEND

    # Blocks

    def LOAD_SPECIAL(self, op: Any) -> None:
        method = self.tracer.manager_method(self.pop(), op.argrepr)
        self.push(NULL, method)

    def BEFORE_WITH(self, op: Any) -> None:
        manager = self.pop()
        enter, leave = (self.tracer.manager_method(manager, n) for n in ("__enter__", "__exit__"))
        self.push(leave, self.tracer.call(enter))
        self.blocks += ["with"] * (op.opname == "SETUP_WITH")

    SETUP_WITH = BEFORE_WITH

    def SETUP_FINALLY(self, _: Any) -> None:
        self.blocks.append("try")

    def POP_BLOCK(self, _: Any) -> None:
        self.blocks.pop()
