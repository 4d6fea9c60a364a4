"""A computation on single numbers, in which all that is linear has been folded together in double precision."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import scipy.special

_CANCELLED = 1e-14  # of its parts: a sum that is only their rounding
_OFFSET = 16  # times its range: a level that is taken off a number before single precision sees it

_NAMED = {name: getattr(np, name) for name in ("sqrt", "exp", "expm1", "log", "log1p", "log10", "floor", "trunc")}
_NAMED |= {name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "rint", "fabs")}
_NAMED |= {"asin": np.arcsin, "acos": np.arccos, "atan": np.arctan, "erf": scipy.special.erf}
# Each in C, where {f} marks single precision, and in NumPy. A truth is 1 or 0.
OPERATIONS: dict[str, tuple[str, Callable[..., Any]]] = {
    **{name: (name + "{f}({0})", function) for name, function in _NAMED.items()},
    "atan2": ("atan2{f}({0}, {1})", np.arctan2),
    "pow": ("pow{f}({0}, {1})", np.power),
    "mul": ("{0} * {1}", np.multiply),
    "div": ("{0} / {1}", np.divide),
    "min": ("{0} > {1} ? {1} : {0}", np.minimum),
    "max": ("{0} < {1} ? {1} : {0}", np.maximum),
    "where": ("{0} != 0 ? {1} : {2}", np.where),
    "lt": ("{0} < {1} ? 1 : 0", np.less),
    "le": ("{0} <= {1} ? 1 : 0", np.less_equal),
    "eq": ("{0} == {1} ? 1 : 0", np.equal),
    "isnan": ("{0} != {0} ? 1 : 0", np.isnan),
}
_SHIFTED = {
    "min": 0,
    "max": 0,
    "where": 1,
    "lt": 0,
    "le": 0,
    "eq": 0,
}  # from this argument on, a level can be taken off


@dataclass(frozen=True)
class Affine:
    """constant + Σ weight · node, over `terms` from a node's number to its weight."""

    constant: float
    terms: dict[int, float] = field(default_factory=dict)

    def __add__(self, other: "Affine") -> "Affine":
        terms = dict(self.terms)
        for node, weight in other.terms.items():
            terms[node] = terms.get(node, 0) + weight
            if abs(terms[node]) <= _CANCELLED * abs(weight):
                del terms[node]
        constant = self.constant + other.constant
        return Affine(constant, terms if math.isfinite(constant) else {})

    def __mul__(self, factor: float) -> "Affine":
        terms = {node: factor * weight for node, weight in self.terms.items()} if factor else {}
        return Affine(factor * self.constant, terms)

    def __sub__(self, other: "Affine") -> "Affine":
        return self + other * -1


@dataclass(frozen=True)
class Node:
    """An `operation` on `arguments`, each the number of a node or a constant. Four have `data` besides:

    "input" has its place; "sum" a constant and a weight for each argument; "lookup" a table; and "argmin" nothing.
    Nodes of one `stage` do not depend on each other.
    """

    operation: str
    arguments: tuple[int | float, ...]
    data: Any
    stage: int

    def evaluate(self, values: Mapping[int, np.ndarray], dtype: Any) -> np.ndarray:
        given = [values[each] if isinstance(each, int) else dtype(each) for each in self.arguments]
        if self.operation == "sum":
            constant, *weights = np.array(self.data, dtype)
            return sum((weight * each for weight, each in zip(weights, given, strict=True)), start=constant)
        if self.operation == "lookup":
            return np.array(self.data, dtype).take(np.nan_to_num(given[0]).astype(int), mode="clip")
        if self.operation == "argmin":
            return np.argmin(np.broadcast_arrays(*given), 0).astype(dtype)
        return OPERATIONS[self.operation][1](*given).astype(dtype)


class Graph:
    """Methods take and give arrays of `Affine`. Every node is evaluated on samples of the inputs, to show its level."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.samples: dict[int, np.ndarray] = {}
        self._known: dict[Any, int] = {}
        self._stage = 0

    def inputs(self, samples: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """One for each column. The node itself is the departure from its level."""
        first = len(self.nodes)
        self.nodes += [Node("input", (), first + i, 0) for i in range(len(levels))]
        self.samples |= dict(enumerate((samples - levels).T, first))
        return _array([Affine(float(level), {first + i: 1.0}) for i, level in enumerate(levels)], levels.shape)

    def apply(self, operation: str, *arguments: np.ndarray) -> np.ndarray:
        """Element by element."""
        arrays, self._stage = np.broadcast_arrays(*arguments), self._stage + 4
        columns = zip(*(each.flat for each in arrays), strict=True)
        return _array([self._apply(operation, list(each)) for each in columns], arrays[0].shape)

    def product(self, left: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        """`left[rows, k]` times a matrix of numbers."""
        found = []
        for row in left:
            nodes = sorted({node for each in row for node in each.terms})
            table = np.array([[each.constant, *(each.terms.get(node, 0) for node in nodes)] for each in row])
            table = table.reshape(len(row), 1 + len(nodes))
            weights = matrix.T @ table
            weights[np.abs(weights) <= _CANCELLED * (np.abs(matrix.T) @ np.abs(table))] = 0
            for constant, *line in weights.tolist():
                found.append(Affine(constant, {node: each for node, each in zip(nodes, line, strict=True) if each}))
        return _array(found, (len(left), matrix.shape[1]))

    def argmin(self, values: np.ndarray) -> np.ndarray:
        """Along the last dimension."""
        self._stage += 4
        rows = values.reshape(-1, values.shape[-1])
        return _array(
            [self._node("argmin", [self._operand(each, 0) for each in row]) for row in rows], values.shape[:-1]
        )

    def lookup(self, table: np.ndarray, places: np.ndarray) -> np.ndarray:
        """`table[places]`, for a table `[rows, columns]` of numbers."""
        self._stage += 4
        columns = [tuple(each) for each in table.T.tolist()]
        found = [
            self._node("lookup", [self._operand(place, 0)], column) if len(set(column)) > 1 else Affine(column[0])
            for place in places.flat
            for column in columns
        ]
        return _array(found, (*places.shape, len(columns)))

    def outputs(self, values: np.ndarray) -> list[int | float]:
        self._stage += 4
        return [self._operand(each, 0) for each in values.flat]

    def needed(self, outputs: Sequence[int | float]) -> list[int]:
        """The nodes on which these depend, in order."""
        found = {each for each in outputs if isinstance(each, int)}
        for number in reversed(range(len(self.nodes))):
            if number in found:
                found.update(each for each in self.nodes[number].arguments if isinstance(each, int))
        return sorted(found)

    def in_single(self, inputs: np.ndarray, outputs: Sequence[int | float]) -> np.ndarray:
        """From `[samples, inputs]` to `[samples, outputs]`, as single precision has it."""
        values = dict(enumerate(inputs.T.astype(np.float32)))
        for number in self.needed(outputs):
            if number not in values:
                values[number] = self.nodes[number].evaluate(values, np.float32)
        return np.stack([values[each] if isinstance(each, int) else np.full(len(inputs), each) for each in outputs], 1)

    def _apply(self, operation: str, given: list[Affine]) -> Affine:
        if not any(each.terms for each in given):
            return Affine(float(OPERATIONS[operation][1](*(np.float64(each.constant) for each in given))))
        if (simple := _simplified(operation, given)) is not None:
            return simple
        if operation == "mul":
            a, b = given
            first, second = map(self._level, given)
            a, b = a - Affine(first), b - Affine(second)
            product = self._node("mul", [self._operand(a, 0), self._operand(b, 1)])
            return product + a * second + b * first + Affine(first * second)
        level, first = 0.0, _SHIFTED.get(operation, len(given))
        if first < len(given):
            level = self._level(next((each for each in given[first:] if each.terms), Affine(0)))
        operands = [self._operand(each - Affine(level * (i >= first)), i) for i, each in enumerate(given)]
        return self._node(operation, operands) + Affine(level * (operation in ("min", "max", "where")))

    def _level(self, value: Affine) -> float:
        """What a number stays close to, if it does."""
        values = np.asarray(value.constant + sum(weight * self.samples[node] for node, weight in value.terms.items()))
        return float(np.float32(values.mean())) if abs(values.mean()) > _OFFSET * np.ptp(values) > 0 else 0.0

    def _operand(self, value: Affine, position: int) -> int | float:
        if not value.terms:
            return float(value.constant)
        if not value.constant and list(value.terms.values()) == [1]:
            return next(iter(value.terms))
        nodes, weights = zip(*sorted(value.terms.items()), strict=True)
        return self._number(Node("sum", nodes, (value.constant, *weights), self._stage - 3 + position))

    def _node(self, operation: str, operands: list[int | float], data: Any = None) -> Affine:
        node = Node(operation, tuple(operands), data, self._stage)
        if not any(isinstance(each, int) for each in operands):
            return Affine(float(node.evaluate({}, np.float64)))
        return Affine(0.0, {self._number(node): 1.0})

    def _number(self, node: Node) -> int:
        """What has been worked out once is used again."""
        key = node.operation, tuple(map(repr, node.arguments)), node.data
        if key not in self._known:
            self._known[key] = len(self.nodes)
            self.samples[len(self.nodes)] = node.evaluate(self.samples, np.float64)
            self.nodes.append(node)
        return self._known[key]


def constants(values: Any) -> np.ndarray:
    numbers = np.asarray(values, dtype=float)
    return _array([Affine(each) for each in numbers.ravel().tolist()], numbers.shape)


def _simplified(operation: str, given: list[Affine]) -> Affine | None:
    match operation, [None if each.terms else each.constant for each in given]:
        case ("mul", [float() as factor, None]) if math.isfinite(factor):
            return given[1] * factor
        case ("mul", [None, float() as factor]) if math.isfinite(factor):
            return given[0] * factor
        case ("div", [None, float() as divisor]) if divisor:
            return given[0] * (1 / divisor)
        case ("where", [float() as chosen, _, _]):
            return given[1 if chosen else 2]
        case ("where", _) if given[1] == given[2]:
            return given[1]
        case ("min" | "max", _) if Affine(math.inf if operation == "min" else -math.inf) in given:
            return given[0] if given[0].terms else given[1]
    return None


def _array(values: list[Affine], shape: tuple[int, ...]) -> np.ndarray:
    return np.fromiter(values, object, len(values)).reshape(shape)
