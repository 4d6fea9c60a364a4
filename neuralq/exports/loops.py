"""A graph as C statements. Nodes that are alike become one loop over tables, and share one array of scratch space."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from neuralq.exports.graph import OPERATIONS, Graph, Node

_FEW = 4  # nodes or terms, which are smaller written out than as a loop
_WIDE = 8  # sums that are worth adding up side by side
_LONG_TABLE = 1024  # entries, from which a table is kept in 16 bits in single precision


class Loops:
    """The inputs are the first entries of the array `w`.

    Attributes:
        tables: the type and the entries of each constant array, named t0, t1 and so on.
        lines: the statements.
        results: an expression for each output.
        scratch: the length of `w`.
    """

    def __init__(self, graph: Graph, outputs: Sequence[int | float], double: bool) -> None:
        self.nodes, self.double, self.literal = graph.nodes, double, partial(literal, double=double)
        self.tables: list[tuple[str, tuple[str, ...]]] = []
        self.lines: list[str] = []
        self.slots = {number: number for number, node in enumerate(graph.nodes) if node.operation == "input"}
        batches = _batches(graph.nodes, [each for each in graph.needed(outputs) if each not in self.slots])
        last_use = {each: i for i, batch in enumerate(batches) for node in batch for each in self._sources(node)}
        last_use |= {each: len(batches) for each in outputs if isinstance(each, int)}
        taken = bytearray(b"\1" * len(self.slots))
        for i, batch in enumerate(batches):
            first = (taken + bytes(len(batch))).find(bytes(len(batch)))
            taken[first : first + len(batch)] = b"\1" * len(batch)
            self.slots |= {number: first + place for place, number in enumerate(batch)}
            self._write([self.nodes[number] for number in batch], first)
            for each in {each for node in batch for each in self._sources(node) if last_use[each] == i}:
                taken[self.slots[each]] = 0
        self.scratch, self.results = len(taken), [self._argument(np.array([[each]], object)) for each in outputs]

    def _sources(self, number: int) -> list[int]:
        return [each for each in self.nodes[number].arguments if isinstance(each, int)]

    def _write(self, nodes: list[Node], first: int) -> None:
        if 1 < len(nodes) < _FEW:
            for i, node in enumerate(nodes):
                self._write([node], first + i)
            return
        operation, count = nodes[0].operation, len(nodes)
        each, target = (f"for (int i = 0; i < {count}; i++) ", f"w[{first} + i]") if count > 1 else ("", f"w[{first}]")
        arguments = np.array([node.arguments for node in nodes], object).T
        if operation == "sum":
            self._write_sums(arguments, np.array([node.data for node in nodes]).T, each, target)
        elif operation == "argmin":
            values = [self._argument(row[None]) for row in arguments]
            self.lines.append(f"{each}{{ const controller_work v[] = {{{', '.join(values)}}}; int best = 0;")
            self.lines.append(f"    for (int k = 1; k < {len(values)}; k++) best = v[k] < v[best] ? k : best;")
            self.lines.append(f"    {target} = (controller_work)best; }}")
        elif operation == "lookup":
            place = self._argument(arguments)
            place = f"{place} > 0 && {place} < {len(nodes[0].data)} ? (int){place} : 0"
            self.lines.append(f"{each}{target} = {self._looked_up(np.array(nodes[0].data), place)};")
        else:
            values = [self._argument(row[None]) for row in arguments]
            self.lines.append(
                f"{each}{target} = {OPERATIONS[operation][0].format(*values, f='f' * (not self.double))};"
            )

    def _write_sums(self, arguments: np.ndarray, data: np.ndarray, each: str, target: str) -> None:
        """Both are `[terms, sums]`, and `data` has the constants first."""
        constant, count = self._entry(data[:1]), len(arguments)
        if count <= _FEW:
            terms = [f"{self._entry(data[1 + k, None])} * {self._argument(arguments[k, None])}" for k in range(count)]
            self.lines.append(f"{each}{target} = {' + '.join([constant] * bool(data[0].any()) + terms)};")
            return
        over, weight, value = f"for (int k = 0; k < {count}; k++) ", self._entry(data[1:]), self._argument(arguments)
        if arguments.shape[1] >= _WIDE and (arguments == arguments[:, :1]).all():
            self.lines.append(f"{each}{target} = {constant};")
            self.lines.append(f"{over}{{ const controller_work x = {value}; {each}{target} += {weight} * x; }}")
        else:
            self.lines.append(
                f"{each}{{ controller_work s = {constant}; {over}s += {weight} * {value}; {target} = s; }}"
            )

    def _argument(self, arguments: np.ndarray) -> str:
        """`[k, i]`: all nodes, or all constants."""
        if isinstance(arguments.flat[0], float):
            return self._entry(arguments.astype(float))
        return f"w[{self._entry(np.vectorize(self.slots.get)(arguments))}]"

    def _entry(self, table: np.ndarray) -> str:
        """An expression for `table[k, i]`, which stores no more of it than varies."""
        table = table[:1] if (table == table[:1]).all() else table
        table = table[:, :1] if (table == table[:, :1]).all() else table
        k, i = np.indices(table.shape)
        if table.dtype.kind == "i":
            base, down, across = table[0, 0], table[-1, 0], table[0, -1]
            down, across = (down - base) // max(k.max(), 1), (across - base) // max(i.max(), 1)
            if (table == base + down * k + across * i).all():
                return _linear(base, down, across)
        if table.size == 1:
            return self.literal(table.item())
        place = _linear(0, table.shape[1] * (len(table) > 1), table.shape[1] > 1)
        if table.dtype.kind == "i":
            return f"{self._table('uint16_t' if table.max() < 2**16 else 'uint32_t', map(str, table.flat))}[{place}]"
        return f"{self._table('controller_work', map(self.literal, table.flat))}[{place}]"

    def _looked_up(self, table: np.ndarray, place: str) -> str:
        if self.double or len(table) < _LONG_TABLE:
            return f"{self._table('controller_work', map(self.literal, table))}[{place}]"
        unit = np.abs(table).max() / (2**15 - 1)
        return f"{self.literal(unit)} * {self._table('int16_t', (str(round(each / unit)) for each in table))}[{place}]"

    def _table(self, kind: str, entries: Iterable[str]) -> str:
        table = kind, tuple(entries)
        if table not in self.tables:
            self.tables.append(table)
        return f"t{self.tables.index(table)}"


def literal(value: float, double: bool) -> str:
    if not math.isfinite(value):
        return "NAN" if math.isnan(value) else "-" * (value < 0) + ("HUGE_VAL" if double else "INFINITY")
    if double:
        return repr(float(value))
    least, most = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)
    return str(np.float32(value and math.copysign(min(max(abs(value), least), most), value))) + "f"


def _batches(nodes: list[Node], numbers: list[int]) -> list[list[int]]:
    """Those of one stage and one form. Sums of the same nodes go together, as the rows of a matrix."""
    shared = Counter((nodes[number].stage, nodes[number].arguments) for number in numbers)
    batches = defaultdict(list)
    for number in numbers:
        node = nodes[number]
        is_row = node.operation == "sum" and shared[node.stage, node.arguments] >= _FEW
        form = node.arguments if is_row else tuple(map(type, node.arguments))
        batches[node.stage, node.operation, form, id(node.data) * (node.operation == "lookup")].append(number)
    return [batches[key] for key in sorted(batches, key=lambda key: key[0])]


def _linear(base: int, down: int, across: int) -> str:
    parts = [name if step == 1 else f"{step} * {name}" for step, name in [(down, "k"), (across, "i")] if step]
    return " + ".join([str(base)] * (bool(base) or not parts) + parts)
