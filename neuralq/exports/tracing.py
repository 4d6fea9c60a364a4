"""From a module's tensor operations to a graph of single numbers. What no input reaches is worked out by torch."""

import math
import warnings
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from neuralq.errors import InputError
from neuralq.exports.graph import OPERATIONS, Affine, Graph, constants

_RENAMED = {"abs": "fabs", "round": "rint", "minimum": "min", "maximum": "max"}
_RENAMED |= {
    f"{kind}_{name}": same for kind in ("logical", "bitwise") for name, same in [("and", "min"), ("or", "max")]
}
# These only move numbers about. Each has its values in the arguments at these places.
_MOVES: dict[str, tuple[int, ...]] = dict.fromkeys(
    ["alias", "clone", "view", "expand", "permute", "unsqueeze", "squeeze", "repeat", "flip"], (0,)
)
_MOVES |= dict.fromkeys(["slice", "select", "split_with_sizes", "index", "index_select", "gather", "cat"], (0,))
_MOVES |= {"diagonal": (0,), "index_put": (0, 2), "slice_scatter": (0, 1), "select_scatter": (0, 1)}


def trace(module: nn.Module, graph: Graph, examples: list[Tensor], inputs: list[np.ndarray]) -> list[np.ndarray]:
    """The module's outputs for these inputs of the graph, which have the shapes of the `examples`."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        table = torch.export.default_decompositions()
        table.update(_DECOMPOSITIONS)
        program = torch.export.export(module, tuple(examples)).run_decompositions(table)
        return [_lifted(each) for each in _Tracer(program.module(check_guards=False), graph).run(*inputs)]


class _Tracer(fx.Interpreter):
    """A value that depends on the inputs is an array of `Affine`."""

    def __init__(self, module: Any, graph: Graph) -> None:
        super().__init__(module)
        self.numbers, self.extra_traceback = graph, False

    def run_node(self, node: Any) -> Any:
        if node.op != "call_function" or not hasattr(node.target, "overloadpacket"):
            return super().run_node(node)
        (args, kwargs), target = self.fetch_args_kwargs_from_env(node), node.target
        name = target.overloadpacket.__name__
        if not any(isinstance(each, np.ndarray) for each in torch.utils._pytree.tree_leaves((args, kwargs))):
            return super().run_node(node)
        if name == "_assert_tensor_metadata":
            return None
        if name == "_to_copy":
            return self._cast(args[0], node.args[0].meta["val"].dtype, node.meta["val"].dtype)
        if name == "full_like":
            return torch.full(args[0].shape, args[1], dtype=node.meta["val"].dtype)
        if name in _MOVES:
            return self._moved(target, _MOVES[name], list(args), kwargs)
        if _RENAMED.get(name, name) in OPERATIONS and not hasattr(self, f"_{name}"):
            return self._of(_RENAMED.get(name, name), *args)
        if not hasattr(self, f"_{name}"):
            raise InputError(f"This controller uses torch's {name}, which has no C form here. Export it as ONNX.")
        result = getattr(self, f"_{name}")(*args, **kwargs)
        return result if isinstance(result, tuple) else np.asarray(result, object)

    def _of(self, operation: str, *arguments: Any) -> np.ndarray:
        return self.numbers.apply(operation, *map(_lifted, arguments))

    def _moved(self, function: Callable[..., Any], places: tuple[int, ...], args: list[Any], kwargs: Any) -> Any:
        """By doing the same to each number's place in a list."""
        if len(args) > 1 and isinstance(args[1], list) and any(isinstance(each, np.ndarray) for each in args[1]):
            table, (chosen,) = args
            return self.numbers.lookup(table.double().reshape(len(table), -1).numpy(), chosen).reshape(
                *chosen.shape, *table.shape[1:]
            )
        pool: list[Affine] = []

        def numbered(value: Any) -> Any:
            if isinstance(value, list):
                return [numbered(each) for each in value]
            values = _lifted(value)
            pool.extend(values.flat)
            return torch.arange(len(pool) - values.size, len(pool)).view(values.shape)

        found = function(*(numbered(each) if i in places else each for i, each in enumerate(args)), **kwargs)
        table = np.fromiter(pool, object, len(pool))
        picked = [np.asarray(table[each.numpy()], object) for each in (found if isinstance(found, list) else [found])]
        return picked if isinstance(found, list) else picked[0]

    def _constant_pad_nd(self, a: np.ndarray, pad: list[int], value: float = 0) -> np.ndarray:
        places = nn.functional.pad(torch.arange(a.size).view(a.shape), pad, value=a.size)
        return np.append(a, constants(value))[places.numpy()]

    def _cast(self, a: np.ndarray, old: torch.dtype, new: torch.dtype) -> np.ndarray:
        if new == torch.bool and old != torch.bool:
            return self._ne(a, 0)
        return self._of("trunc", a) if old.is_floating_point and not new.is_floating_point else a

    def _add(self, a: Any, b: Any, alpha: float = 1) -> np.ndarray:
        return _lifted(a) + _lifted(b) * alpha

    def _sub(self, a: Any, b: Any, alpha: float = 1) -> np.ndarray:
        return self._add(a, b, -alpha)

    def _neg(self, a: np.ndarray) -> np.ndarray:
        return a * -1

    def _reciprocal(self, a: np.ndarray) -> np.ndarray:
        return self._of("div", 1, a)

    def _rsqrt(self, a: np.ndarray) -> np.ndarray:
        return self._of("div", 1, self._of("sqrt", a))

    def _pow(self, a: Any, power: Any) -> np.ndarray:
        if isinstance(power, Tensor) and power.numel() == 1:
            power = float(power)
        if isinstance(power, int | float) and power in range(1, 9):
            return reduce(lambda total, _: self._of("mul", total, a), range(int(power) - 1), a)
        return self._of("pow", a, power)

    def _sigmoid(self, a: np.ndarray) -> np.ndarray:
        return self._of("div", 1, self._add(self._of("exp", a * -1), 1))

    def _sign(self, a: np.ndarray) -> np.ndarray:
        return self._of("lt", 0, a) - self._of("lt", a, 0)

    def _clamp(self, a: Any, min: Any = None, max: Any = None) -> np.ndarray:
        return self._of("min", self._of("max", a, -math.inf if min is None else min), math.inf if max is None else max)

    def _gt(self, a: Any, b: Any) -> np.ndarray:
        return self._of("lt", b, a)

    def _ge(self, a: Any, b: Any) -> np.ndarray:
        return self._of("le", b, a)

    def _ne(self, a: Any, b: Any) -> np.ndarray:
        return self._logical_not(self._of("eq", a, b))

    def _logical_not(self, a: np.ndarray) -> np.ndarray:
        return self._sub(1, a)

    _bitwise_not, _bitwise_xor, _logical_xor = _logical_not, _ne, _ne

    def _mm(self, a: Any, b: Any) -> np.ndarray:
        if isinstance(b, Tensor):
            return self.numbers.product(a, b.detach().double().numpy())
        if isinstance(a, Tensor):
            return self._mm(b.T, a.T).T
        return self._sum(self._of("mul", a[:, :, None], b), [1])

    def _addmm(self, bias: Any, a: Any, b: Any) -> np.ndarray:
        return self._add(bias, self._mm(a, b))

    def _bmm(self, a: Any, b: Any) -> np.ndarray:
        return np.stack([self._mm(*each) for each in zip(a, b, strict=True)])

    def _sum(self, a: np.ndarray, dims: Any = None, keepdim: bool = False, dtype: Any = None) -> np.ndarray:
        return np.add.reduce(a, _axes(a, dims), keepdims=keepdim, initial=Affine(0.0))  # type: ignore[call-overload]

    def _mean(self, a: np.ndarray, dims: Any = None, keepdim: bool = False) -> np.ndarray:
        total = np.asarray(self._sum(a, dims, keepdim), object)
        return total * (total.size / a.size)

    def _cumsum(self, a: np.ndarray, dim: int) -> np.ndarray:
        return a.cumsum(dim)

    def _any(self, a: np.ndarray, dims: Any = None, keepdim: bool = False) -> np.ndarray:
        return self._of("lt", 0.5, self._sum(a, dims, keepdim))

    def _amin(self, a: np.ndarray, dims: Any = None, keepdim: bool = False) -> np.ndarray:
        """By halves, so that each stage is one loop."""
        for axis in _axes(a, dims):
            while (size := a.shape[axis]) > 1:
                half = np.arange((size + 1) // 2)
                a = self._of("min", a.take(half, axis), a.take(half + size // 2, axis))
        return a if keepdim else a.squeeze(_axes(a, dims))

    def _amax(self, a: np.ndarray, dims: Any = None, keepdim: bool = False) -> np.ndarray:
        return self._amin(a * -1, dims, keepdim) * -1

    def _argmin(self, a: np.ndarray, dim: int, keepdim: bool = False) -> np.ndarray:
        places = self.numbers.argmin(np.moveaxis(a, dim, -1))
        return np.expand_dims(places, dim) if keepdim else places


def _lifted(value: Any) -> np.ndarray:
    if isinstance(value, np.ndarray | Affine):
        return np.asarray(value, object)
    return constants(value.detach().double() if isinstance(value, Tensor) else value)


def _axes(a: np.ndarray, dims: Any) -> tuple[int, ...]:
    return (dims,) if isinstance(dims, int) else tuple(dims or range(a.ndim))


def _normalised(x: Tensor, mean: Tensor, variance: Tensor, weight: Any, bias: Any, eps: float) -> Any:
    scale = (variance + eps).rsqrt()
    return (x - mean) * scale * (1 if weight is None else weight) + (0 if bias is None else bias), mean, scale


def _layer_norm(x: Tensor, shape: list[int], weight: Any, bias: Any, eps: float) -> Any:
    dims = list(range(-len(shape), 0))
    mean = x.mean(dims, keepdim=True)
    return _normalised(x, mean, (x - mean).square().mean(dims, keepdim=True), weight, bias, eps)


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    exact = approximate == "none"
    return x * (1 + ((x / 2**0.5).erf() if exact else ((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3)).tanh())) / 2


_aten = torch.ops.aten
_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    _aten.native_layer_norm.default: _layer_norm,
    _aten._native_batch_norm_legit_no_training.default: lambda x, weight, bias, mean, variance, _, eps: _normalised(
        x, mean, variance, weight, bias, eps
    ),
    _aten.gelu.default: _gelu,
    _aten.relu.default: lambda x: x.clamp(min=0),
    _aten.hardtanh.default: lambda x, low=-1, high=1: x.clamp(low, high),
    _aten.leaky_relu.default: lambda x, slope=0.01: x.where(x > 0, slope * x),
    _aten.elu.default: lambda x, alpha=1, scale=1, rate=1: scale * x.where(x > 0, alpha * (rate * x).expm1()),
}
