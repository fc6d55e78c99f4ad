"""Find norms that a model writes out in arithmetic, by what they compute.

Starting from a tensor x, each op that follows gets a polynomial in x, its moments over the
channels or over a whole sample, vectors with a value for each channel, and inverse roots. A norm is
a node whose polynomial is `(x - mean) · rstd · weight + bias`, however the model has spelled that.
"""

import heapq
import math
import operator
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import sympy
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from .._kernels.arguments import Form
from .._operands import Tensors
from . import strides
from .effects import Effects, name_of, value
from .patterns import Match, Table, read

X, MEAN, SQUARE = sympy.symbols("x mean square")  # The last is the mean of x².
VARIANCES: dict[Any, Form] = {SQUARE - MEAN**2: "centred", SQUARE: "rms"}
MAX_OPS = 24  # The longest spelling has half as many.


class Unknown(Exception):
    """This op cannot be part of a norm."""


class Term(NamedTuple):
    """A value that depends on x."""

    polynomial: Any
    dims: tuple[int, ...]  # which of x's dimensions each of its own is
    # The value is the polynomial's mean over these, which are only some of the norm's dimensions.
    averaged: frozenset[int] = frozenset()


class Root(NamedTuple):
    """An rstd, and the norm that it belongs to."""

    form: Form
    eps: float
    running_var: Node | None = None


class Reader:
    """The polynomials that follow from one x. Its methods have the signatures of torch's ops."""

    def __init__(self, x: Node, effects: Effects, over: Iterable[int]) -> None:
        self.over = frozenset(over)  # the dimensions of x that the moments are over
        self.x, self.effects, self.channels = x, effects, value(x).shape[1]
        self.terms = {x: Term(X, tuple(range(value(x).dim())))}
        self.vectors: dict[Node, Any] = {}  # the polynomials of those that do not depend on x
        self.meanings: dict[Any, Node | Root] = {}  # of the symbols

    def follow(self) -> None:
        """Evaluate x's users in the graph's order, so that a node's arguments come before it."""
        queue = sorted((self.effects.position[user], user) for user in self.x.users)
        while queue and len(self.terms) < MAX_OPS:
            _, node = heapq.heappop(queue)
            # An op such as `weight.type_as(x)` uses x, but its result is still only a vector.
            if node not in self.terms and (term := self._evaluate(node)) and term.dims:
                self.terms[node] = term
            elif node.target is not torch.var_mean:
                continue
            for user in node.users:
                heapq.heappush(queue, (self.effects.position[user], user))

    def _evaluate(self, node: Node) -> Any:
        if (
            not node.op.startswith("call")
            or node.target not in OPS
            or not self.effects.is_reliable(node)
        ):
            return None
        x, result = value(self.x), value(node)
        # A result in any other dtype is rounded on purpose, or has more range than the kernels.
        dtypes = x.dtype, torch.promote_types(x.dtype, torch.float32)
        if result.device != x.device or result.dtype not in dtypes:
            return None
        try:
            return read({node.target: OPS[node.target].__get__(self)}, node)
        except Unknown:
            return None

    def _symbol(self, meaning: Node | Root) -> Any:
        known = {each: symbol for symbol, each in self.meanings.items()}
        symbol = known.get(meaning, sympy.Symbol(f"s{len(known)}"))
        self.meanings[symbol] = meaning
        return symbol

    def _term(self, node: Any) -> Term:
        if not (isinstance(node, Node) and node in self.terms) or self.terms[node].averaged:
            raise Unknown
        return self.terms[node]

    def _operand(self, argument: Any) -> Term:
        """A number or a vector has no `dims`."""
        if type(argument) in (int, float) and math.isfinite(argument):
            return Term(sympy.Rational(argument), ())
        if not (isinstance(argument, Node) and self.effects.is_reliable(argument)):
            raise Unknown
        if argument in self.terms:
            return self._term(argument)
        if argument not in self.vectors:
            if not self._is_vector(argument):
                raise Unknown
            self.vectors[argument] = self._spell(argument)
        return Term(self.vectors[argument], ())

    def _is_vector(self, node: Node) -> bool:
        sizes = [size for size in value(node).shape if not strides.are_equal([size], [1])]
        return strides.are_equal(sizes, [self.channels])

    def _spell(self, node: Node) -> Any:
        """Express a vector in terms of the vectors that it is made of."""
        if _is_reshape(node):
            source: Any = node.args[0]
            if self.effects.is_reliable(source) and self._is_vector(source):
                return self._operand(source).polynomial
        elif (term := self._evaluate(node)) and not term.dims:
            # Other arithmetic than that of frozen statistics makes a weight of its own.
            meanings = map(self.meanings.get, term.polynomial.free_symbols)
            if term.polynomial.is_Symbol or any(isinstance(each, Root) for each in meanings):
                return term.polynomial
        return self._symbol(node)

    def _combine(self, function: Any, first: Any, second: Any) -> Term:
        terms = self._operand(first), self._operand(second)
        dims = terms[0].dims or terms[1].dims
        for argument, term in zip((first, second), terms, strict=True):
            if term.dims and term.dims != dims:
                raise Unknown
            if dims and not term.dims and isinstance(argument, Node):
                shape, place = value(argument).shape, dims.index(1) - len(dims)
                if not (-place <= len(shape) <= len(dims) and shape[place] != 1):
                    raise Unknown
        return Term(self._exactly(function, terms[0].polynomial, terms[1].polynomial), dims)

    def _exactly(self, function: Any, first: Any, second: Any) -> Any:
        """Apply an operator, unless algebra would drop something that floats and autograd keep.

        `0 * b` and `b - b` give b a gradient of zeros, and pass on its infinities.
        """
        result = function(first, second)
        if function in (operator.add, operator.sub):
            if _monomials(first) & _monomials(second):
                raise Unknown
        elif result.free_symbols != first.free_symbols | second.free_symbols or result == 0:
            raise Unknown
        if function is operator.truediv and not self._is_root(second):
            raise Unknown
        if function is operator.mul and all(_depends_on_x(each) for each in (first, second)):
            _check_squared(first, second)
        return result

    def _is_root(self, polynomial: Any) -> bool:
        """Return whether the polynomial has only numbers and roots, and so cannot be zero."""
        meanings = map(self.meanings.get, polynomial.free_symbols)
        return polynomial != 0 and all(isinstance(each, Root) for each in meanings)

    def add(self, input: Any, other: Any) -> Term:
        return self._combine(operator.add, input, other)

    def sub(self, input: Any, other: Any) -> Term:
        return self._combine(operator.sub, input, other)

    def mul(self, input: Any, other: Any) -> Term:
        return self._combine(operator.mul, input, other)

    def div(self, input: Any, other: Any) -> Term:
        return self._combine(operator.truediv, input, other)

    def pow(self, input: Any, exponent: Any) -> Term:
        polynomial, dims, _ = self._operand(input)
        if type(exponent) not in (int, float) or exponent not in (2, -1, 0.5, -0.5):
            raise Unknown
        if abs(exponent) == 0.5:
            if not dims:  # The input is a running variance plus eps.
                polynomial = (self._evaluate(input) or Term(polynomial, ())).polynomial
            return Term(self._rstd(polynomial) ** int(-2 * exponent), dims)
        if exponent == 2:
            return Term(self._exactly(operator.mul, polynomial, polynomial), dims)
        return Term(self._exactly(operator.truediv, sympy.S.One, polynomial), dims)

    def square(self, input: Any) -> Term:
        return self.pow(input, 2)

    def sqrt(self, input: Any) -> Term:
        return self.pow(input, 0.5)

    def rsqrt(self, input: Any) -> Term:
        return self.pow(input, -0.5)

    def reciprocal(self, input: Any) -> Term:
        return self.pow(input, -1)

    def _rstd(self, polynomial: Any) -> Any:
        eps, variance = sympy.expand(polynomial).as_coeff_Add()
        if variance in VARIANCES:
            return self._symbol(Root(VARIANCES[variance], float(eps)))
        if isinstance(running_var := self.meanings.get(variance), Node):
            return self._symbol(Root("centred", float(eps), running_var))
        raise Unknown

    def _axes(self, term: Term, dim: Any) -> frozenset[int]:
        axes = dim if isinstance(dim, list | tuple) else [dim]
        if not axes or any(type(axis) is not int for axis in axes):
            raise Unknown
        return frozenset(term.dims[axis] for axis in axes)

    def _over_set(self, input: Any, dim: Any) -> Term:
        if self._axes(term := self._term(input), dim) != self.over:
            raise Unknown
        return term

    def _mean(self, polynomial: Any) -> Any:
        expanded = sympy.expand(polynomial)
        vectors = [each for each in expanded.free_symbols if each not in (X, MEAN, SQUARE)]
        if vectors or not expanded.is_polynomial(X) or not 0 < sympy.degree(expanded, X) <= 2:
            raise Unknown
        if (mean := expanded.xreplace({X**2: SQUARE}).xreplace({X: MEAN})).is_number:
            raise Unknown
        return mean

    def _variance(self, polynomial: Any) -> Any:
        _check_squared(polynomial)
        return self._mean(polynomial**2) - self._mean(polynomial) ** 2

    def mean(self, input: Any, dim: Any, keepdim: Any = False) -> Any:
        """A model may average over one dimension after another."""
        if not (isinstance(input, Node) and input in self.terms and keepdim is True):
            raise Unknown
        term = self.terms[input]
        averaged, mean = term.averaged | self._axes(term, dim), self._mean(term.polynomial)
        if averaged < self.over:
            return term._replace(averaged=averaged)
        return averaged == self.over and Term(mean, term.dims)

    def sum(self, input: Any, dim: Any, keepdim: Any = False) -> Any:
        polynomial, dims, _ = self._over_set(input, dim)
        sizes = [value(input).shape[dims.index(axis)] for axis in self.over]
        is_known = keepdim is True and all(type(size) is int for size in sizes)
        return is_known and Term(self._mean(polynomial) * math.prod(sizes), dims)

    def var(
        self, input: Any, dim: Any, unbiased: Any = True, keepdim: Any = False,
        correction: Any = None,
    ) -> Any:  # fmt: skip
        polynomial, dims, _ = self._over_set(input, dim)
        biased = unbiased is False or (type(correction) is int and correction == 0)
        return biased and keepdim is True and Term(self._variance(polynomial), dims)

    def getitem(self, pair: Any, index: Any) -> Any:
        """Read one result of `var_mean`, which has no polynomial of its own."""
        if not (isinstance(pair, Node) and pair.target is torch.var_mean and index in (0, 1)):
            raise Unknown
        variance = read({pair.target: self.var}, pair)
        if variance and index == 1:
            return variance._replace(polynomial=self._mean(self._term(pair.args[0]).polynomial))
        return variance

    def normalize(
        self, input: Any, p: Any = 2.0, dim: Any = 1, eps: Any = 1e-12, out: Any = None
    ) -> Term:
        polynomial, dims, _ = self._over_set(input, dim)
        if polynomial != X or type(p) not in (int, float) or p != 2 or out is not None:
            raise Unknown
        root = math.sqrt(self.channels)
        rstd = self._symbol(Root("clamped", float(eps) / root))
        return Term(X * rstd / sympy.Rational(root), dims)

    def layer_norm(
        self, input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None,
        eps: Any = 1e-5, cudnn_enable: Any = True,
    ) -> Term:  # fmt: skip
        polynomial, dims, _ = self._over_set(input, list(range(-len(normalized_shape), 0)))
        rstd = self._rstd(self._variance(polynomial) + self._operand(eps).polynomial)
        scale, shift = self._operand(weight or 1).polynomial, self._operand(bias or 0).polynomial
        return Term((polynomial - self._mean(polynomial)) * rstd * scale + shift, dims)

    def rms_norm(
        self, input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None
    ) -> Term:
        polynomial, dims, _ = self._over_set(input, list(range(-len(normalized_shape), 0)))
        if eps is None:
            eps = torch.finfo(torch.promote_types(value(input).dtype, torch.float32)).eps
        _check_squared(polynomial)
        rstd = self._rstd(self._mean(polynomial**2) + self._operand(eps).polynomial)
        return Term(polynomial * rstd * self._operand(weight or 1).polynomial, dims)

    def permute(self, input: Any, *axes: Any, dims: Any = None) -> Term:
        term = self._term(input)
        order = dims or (axes[0] if isinstance(axes[0], list | tuple) else axes)
        return term._replace(dims=tuple(term.dims[axis] for axis in order))

    def transpose(self, input: Any, dim0: Any, dim1: Any) -> Term:
        order = list(range(len(self._term(input).dims)))
        order[dim0], order[dim1] = order[dim1], order[dim0]
        return self.permute(input, order)

    def movedim(self, input: Any, source: Any, destination: Any) -> Term:
        order = list(range(rank := len(self._term(input).dims)))
        order.insert(destination % rank, order.pop(source))
        return self.permute(input, order)

    def convert(self, input: Any, *_: Any, **__: Any) -> Term:
        """A change of dtype or layout leaves the polynomial as it is."""
        return self._operand(input)


def _monomials(polynomial: Any) -> set[Any]:
    return set(sympy.expand(polynomial).as_coefficients_dict()) - {0} if polynomial else set()


def _depends_on_x(polynomial: Any) -> bool:
    return bool(polynomial.free_symbols & {X, MEAN, SQUARE})


def _check_squared(*factors: Any) -> None:
    """The kernels square x as it is. A model may scale it first to avoid an overflow."""
    if any(sympy.expand(factor) not in (X, MEAN, X - MEAN, MEAN - X) for factor in factors):
        raise Unknown


def _spellings(name: str) -> list[Any]:
    functions = [getattr(module, name, None) for module in (operator, torch, F)]
    return [name, *filter(callable, functions)]


OPS: Table = {
    target: method
    for name, method in vars(Reader).items()
    if name not in ("follow", "convert", "getitem") and not name.startswith("_")
    for target in _spellings(name)
}
OPS |= {operator.truediv: Reader.div, operator.getitem: Reader.getitem}
OPS |= dict.fromkeys(["to", "float", "double", "type_as", "contiguous"], Reader.convert)


def _is_reshape(node: Node) -> bool:
    if node.target is operator.getitem:
        index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
        return all(each in (None, ..., slice(None)) for each in index)
    reshapes = node.op == "call_method" and node.target in ("reshape", "view", "unsqueeze")
    return reshapes and getattr(value(node.args[0]), "dtype", None) == value(node).dtype


def norms(effects: Effects) -> Iterator[Match]:
    """Yield the norms that are written out. Of two that overlap, the earlier one wins."""
    inside: set[Node] = set()  # of the norms so far
    results: set[Node] = set()
    has_sample_moments = any(map(_is_sample_moment, effects.position))
    for x in effects.position:
        fake = value(x)
        if x in inside or not (effects.is_reliable(x) and _has_channels(fake)):
            continue
        for over in [(1,), range(1, fake.dim())][: 1 + has_sample_moments]:
            reader = Reader(x, effects, over)
            reader.follow()
            for last in reversed(reader.terms):
                if last in inside or last in results or not (found := _match(reader, last)):
                    continue
                if inside.isdisjoint(found.inner) and results.isdisjoint(found.inner):
                    inside.update(found.inner)
                    results.add(last)
                    yield found


def _is_sample_moment(node: Node) -> bool:
    """Only a graph that may have such a node is worth reading a second time."""
    if name_of(node) not in ("mean", "sum", "var", "var_mean"):
        return False
    fake = value(node)[0] if isinstance(value(node), tuple) else value(node)
    return isinstance(fake, Tensor) and all(type(n) is int and n == 1 for n in fake.shape[1:])


def _has_channels(x: Tensor) -> bool:
    """In a matrix, dimension 1 is the last one, and its norm is a transformer's."""
    return x.dim() > 2 and x.is_floating_point() and type(x.shape[1]) is int and x.shape[1] > 1


def _feeds_linear_layers(last: Node, dims: tuple[int, ...]) -> bool:
    """Return whether only linear layers read the permuted result.

    ConvNeXt's are 1x1 convolutions.
    """
    return (
        len(dims) > 3  # A sequence's norm is a transformer's.
        and dims == (0, *range(2, len(dims)), 1)
        and {user.target for user in last.users} == {F.linear}
    )


def _match(reader: Reader, last: Node) -> Match | None:
    polynomial, dims, _ = reader.terms[last]
    roots = [s for s in polynomial.free_symbols if isinstance(reader.meanings.get(s), Root)]
    permuted = dims != reader.terms[reader.x].dims
    if len(roots) != 1 or (permuted and not _feeds_linear_layers(last, dims)):
        return None
    root: Any = reader.meanings[roots[0]]
    is_whole = len(reader.over) > 1
    if is_whole and (root.form != "centred" or root.running_var or permuted):
        return None
    polynomial = sympy.expand(polynomial)
    scale = polynomial.coeff(X * roots[0])
    if scale == 0:
        return None
    mean = sympy.expand(-polynomial.coeff(X, 0).coeff(roots[0]) / scale)
    bias = sympy.expand(polynomial - (X - mean) * roots[0] * scale)
    factor, weight = scale.as_coeff_Mul()
    vectors = {symbol: each for symbol, each in reader.meanings.items() if isinstance(each, Node)}
    means = vectors if root.running_var else [MEAN if root.form == "centred" else 0]
    if not (weight in (1, *vectors) and bias in (0, *vectors) and mean in means):
        return None

    running = vectors.get(mean), root.running_var
    tensors = Tensors(reader.x, vectors.get(weight), vectors.get(bias), *running)
    between = _between(reader, last, tensors)
    inner = [node for node in between if node not in reader.vectors]
    effects, first = reader.effects, [*between, last][0]
    if (
        any(user not in (*inner, last) for node in inner for user in node.users)
        or effects.region[first] != effects.region[last]
        or effects.is_written([*tensors, *between], first, last)
        or any(value(t).requires_grad for t in running if t)
    ):
        return None
    name = "group_norm" if is_whole else "batch_norm" if root.running_var else "channel_norm"
    return Match(
        name, tensors, int(is_whole), not root.running_var,
        root.form, eps=root.eps, nodes=(last,),
        inner=tuple(inner), spelling=tuple(between), permutation=dims * permuted,
        factor=1.0 if math.isclose(factor, 1, rel_tol=1e-15) else float(factor),
    )  # fmt: skip


def _between(reader: Reader, last: Node, tensors: Tensors) -> list[Node]:
    """Return the nodes that compute `last` from the norm's tensors, in the graph's order."""
    found, pending = set(), [last]
    while pending:
        for node in pending.pop().all_input_nodes:
            known = node in reader.terms or node in reader.vectors or name_of(node) == "var_mean"
            if known and node not in found and node not in tensors and node.op.startswith("call"):
                found.add(node)
                pending.append(node)
    return sorted(found, key=reader.effects.position.__getitem__)
