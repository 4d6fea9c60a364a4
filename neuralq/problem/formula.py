"""Arithmetic formulas over named signals. Checking one needs no torch; a formula is never run as Python."""

import ast
import math
import operator
import unicodedata
from collections.abc import Sequence
from functools import cache, partial, reduce
from typing import TYPE_CHECKING, Any

from neuralq import limits
from neuralq.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

_UNARY = ["sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "exp", "log", "log10"]
_UNARY += ["sqrt", "abs", "sign"]
# The fewest and the most arguments of each function.
_ARITY = dict.fromkeys([*_UNARY, "wrap"], (1, 1)) | {"atan2": (2, 2), "min": (2, 99), "max": (2, 99)}
_OF_SIGNALS = ("setpoint", "rate")  # these take a name, and give another signal
_OPERATORS = {
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


def wrap(angle: "Tensor") -> "Tensor":
    """The same angle in [-π, π]."""
    return angle - math.tau * (angle / math.tau).round()


class Formula:
    """A formula of numbers, names, `+ - * / **`, `pi`, `wrap` and the elementary functions.

    `setpoint(y)` and `rate(u)` count as names.
    """

    def __init__(self, text: str) -> None:
        if len(text) > limits.FORMULA_CHARACTERS:
            raise InputError(
                f"A formula has {len(text):,} characters; the limit is {limits.FORMULA_CHARACTERS:,}. "
                "Give the cost as Q and R, or as a Python function."
            )
        self.text = " ".join(text.split())
        self.names: set[str] = set()
        if "#" in text:
            raise self._refusal("holds a #, which would hide the rest of it. Remove the comment")
        try:
            tree = ast.parse(self.text, mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            cause = getattr(error, "msg", "it is too long a chain. Group its terms in brackets")
            raise self._refusal(f"cannot be read: {cause}. Write it like x**2 + 0.1*u**2") from None
        self._tree = self._prepared(tree, depth=0)

    @property
    def uses_memory(self) -> bool:
        """Whether it holds a set point or a rate, which no single row gives."""
        return any("(" in name for name in self.names)

    def require(self, names: Sequence[str]) -> None:
        """Refuse a formula that uses a name other than `names`."""
        signals = [name for name in names if not name.startswith(tuple(f"{each}(" for each in _OF_SIGNALS))]
        unknown = self.names - {_identifier(name) for name in names} - {"pi"}
        if stray := sorted(name for name in unknown if name.startswith("setpoint(")):
            raise self._refusal(f"uses {stray[0]}, but that signal is not tracked. List it in track")
        if unknown:
            raise self._refusal(
                f"uses {', '.join(sorted(unknown))}, but the signals are {', '.join(signals)}. "
                'Correct the name, or name a column with a table such as { torque = "Torque (Nm)" }'
            )

    def __call__(self, names: Sequence[str], signals: "Tensor") -> "Tensor":
        """Evaluate on `signals[..., len(names)]`."""
        import simpleeval
        import torch

        # Numbers become tensors, so that 9**9**9 overflows at once and 1/0 is infinite.
        def number(value: float) -> "Tensor":
            return torch.full((), float(value), dtype=signals.dtype, device=signals.device)

        values = {"pi": number(math.pi)} | dict(zip(map(_identifier, names), signals.unbind(-1), strict=True))
        evaluator = simpleeval.SimpleEval(operators=_OPERATORS, functions=_functions(), names=values)
        evaluator.nodes[ast.Constant] = lambda node: number(node.value)
        return evaluator.eval(self.text, previously_parsed=self._tree).expand(signals.shape[:-1])

    def _prepared(self, node: ast.expr, depth: int) -> ast.expr:
        """Checked, with set points and rates as names, and squares as products, which are far faster than powers."""
        if depth > limits.FORMULA_DEPTH:
            raise self._refusal(f"is nested more than {limits.FORMULA_DEPTH} deep. Write it with fewer brackets")
        inner = partial(self._prepared, depth=depth + 1)
        match node:
            case ast.Constant(value=int() | float() as value) if type(value) is not bool and value < 1e300:
                return node
            case ast.Name(id=name):
                self.names.add(name)
                return node
            case ast.BinOp(op=ast.BitXor()):
                raise self._refusal("uses ^. Write a power as **")
            case ast.BinOp(op=ast.Pow(), right=ast.Constant(value=2)):
                return _call("square", inner(node.left))
            case ast.BinOp(op=ast.Add() | ast.Sub()):
                return _call("add", *map(inner, _terms(node)))
            case ast.BinOp() if type(node.op) in _OPERATORS:
                return ast.BinOp(inner(node.left), node.op, inner(node.right))
            case ast.UnaryOp() if type(node.op) in _OPERATORS:
                return ast.UnaryOp(node.op, inner(node.operand))
            case ast.Call(func=ast.Name(id=name), keywords=[]) if name in _OF_SIGNALS:
                if len(node.args) != 1 or not isinstance(node.args[0], ast.Name):
                    raise self._refusal(f"gives {name} something other than a signal's name. Write it like {name}(y)")
                return inner(ast.Name(f"{name}({node.args[0].id})", ast.Load()))
            case ast.Call(func=ast.Name(id=name), keywords=[]) if name in _ARITY:
                if not _ARITY[name][0] <= len(node.args) <= _ARITY[name][1]:
                    raise self._refusal(f"gives {name} {len(node.args)} arguments. Give it {_ARITY[name][0]}")
                return _call(name, *map(inner, node.args))
        raise self._refusal(
            f"holds {(ast.get_source_segment(self.text, node) or '')[:40]!r}, which is not arithmetic. "
            f"Use numbers, names, + - * / **, pi and {', '.join([*_ARITY, *_OF_SIGNALS])}"
        )

    def _refusal(self, complaint: str) -> InputError:
        shown = self.text if len(self.text) < 80 else self.text[:77] + "..."
        return InputError(f"The formula {shown!r} {complaint}.")


def _call(name: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(name, ast.Load()), list(arguments), [])


def _terms(node: ast.expr) -> list[ast.expr]:
    """Python nests a sum as deep as it is long."""
    terms = []
    while isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
        terms.append(node.right if isinstance(node.op, ast.Add) else ast.UnaryOp(ast.USub(), node.right))
        node = node.left
    return [node, *reversed(terms)]


def _identifier(name: str) -> str:
    """Python's parser normalises names in this way, so that µ and μ are one letter."""
    return unicodedata.normalize("NFKC", name)


@cache
def _functions() -> dict[str, Any]:
    import torch

    return {name: getattr(torch, name) for name in [*_UNARY, "atan2"]} | {
        "wrap": wrap,
        "add": lambda *values: reduce(operator.add, values),
        "square": lambda value: value * value,
        "min": lambda *values: reduce(torch.minimum, values),
        "max": lambda *values: reduce(torch.maximum, values),
    }
