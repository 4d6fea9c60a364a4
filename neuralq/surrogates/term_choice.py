"""Picking a few nonlinear terms, greedily, from very many products of simple functions."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from neuralq.data.regression import FOLDS, ridge_solve, thin
from neuralq.surrogates.terms import FACTORS, Terms

_MOST_TERMS = 60
_LUCK = 40  # over the independent rows: the further share that picking on those same rows may give by chance
_ROWS = 3_000  # on which terms are picked
_WORTH = 0.03  # the share of an output's unexplained variance that the terms must explain on held-out rows


@dataclass(frozen=True)
class Regression:
    """The terms are to explain what the columns `linear` leave of `change`.

    Attributes:
        negligible: for each output, a variance that is counted as unexplained whatever is done.
        evidence: the number of independent rows that the table is worth.
        factors: the most in a term.
        taken: from a function of every row of the log to a column of this table.
    """

    linear: Tensor
    change: Tensor
    negligible: Tensor
    evidence: float
    factors: int
    taken: Callable[[Tensor], Tensor]


def choose_terms(terms: Terms, variables: Tensor, circles: Tensor, regression: Regression, left: Tensor) -> None:
    """`left` is what the linear columns leave."""
    if (left.square().mean(0) <= _WORTH * regression.negligible).all():
        terms.factors = torch.zeros(0, FACTORS, dtype=torch.long)
        return
    picks = thin(len(regression.linear), _ROWS)
    atoms, evidence = regression.taken(terms.atoms(variables))[picks], min(regression.evidence, len(picks))
    sample = replace(regression, linear=regression.linear[picks], change=regression.change[picks], evidence=evidence)
    terms.factors = _grow(atoms, terms.allowed(variables, circles), terms.still_atoms(), sample)
    if len(terms):
        terms.factors = terms.factors[: _worthwhile(regression.taken(terms.of(variables)), regression)]


def _grow(atoms: Tensor, allowed: Tensor, still: Tensor, regression: Regression) -> Tensor:
    """Forward selection among (a term or a simple function) times (any function), as rows of places in `atoms`."""
    rows, linear, change, evidence = len(atoms), regression.linear, regression.change, regression.evidence
    count = int(still.sum())
    values, vectors = torch.linalg.eigh(linear.T @ linear)
    found = linear @ (vectors / values.clamp(min=1e-300).sqrt())[:, values > 1e-11 * values[-1]]
    found = torch.linalg.qr(found).Q
    residual = change - found @ (found.T @ change)
    floor = regression.negligible * rows + 1e-300
    simple = [(), *((i,) for i in range(1, 1 + count * (3 if count <= 8 else 1)) if allowed[i])]
    parents: list[tuple[int, ...]] = []
    columns, sizes, left = atoms[:0].new_zeros(0, rows), atoms[:0], atoms[:0]

    def adopt(parent: tuple[int, ...]) -> None:
        nonlocal columns, sizes, left
        column = atoms[:, list(parent)].prod(1)
        children = column[:, None] * atoms
        size = children.square().sum(0)
        parents.append(parent)
        columns, sizes = torch.cat([columns, column[None]]), torch.cat([sizes, size[None]])
        left = torch.cat([left, (size - (found.T @ children).square().sum(0))[None] * allowed])

    for each in simple:
        adopt(each)
    left[0, : 1 + count] = 0  # what is linear is the structure's to choose
    if regression.factors == 1:  # being stuck still cancels whatever pushes
        left[1:] *= still
    chosen: list[tuple[int, ...]] = []
    while len(chosen) < min(_MOST_TERMS, rows // 20):
        unexplained = residual.square().sum(0) + floor
        shares = sum(((columns * each) @ atoms).square() for each in (residual / unexplained.sqrt()).T)
        # Of terms that explain nearly as much, the one with fewer factors carries further beyond the data.
        simplicity = atoms.new_tensor([0.9 ** len(each) for each in parents])[:, None]
        scores = torch.where(left > 1e-9 * sizes, shares / left, 0) * simplicity
        parent, atom = divmod(int(scores.argmax()), atoms.shape[1])
        if not scores[parent, atom] > math.log(evidence * scores.numel()) / evidence:
            break
        column = columns[parent] * atoms[:, atom]
        for _ in range(2):
            column = column - found @ (found.T @ column)
        column = column / column.norm()
        found, residual = torch.cat([found, column[:, None]], 1), residual - torch.outer(column, column @ residual)
        left = left - ((columns * column) @ atoms).square()
        chosen.append((*parents[parent], atom))
        if len(chosen[-1]) < regression.factors:
            adopt(chosen[-1])
    return torch.tensor([(*each, *[0] * (FACTORS - len(each))) for each in chosen]).long().view(-1, FACTORS)


def _worthwhile(terms: Tensor, regression: Regression) -> int:
    """How many of the terms, in the order picked, predict held-out runs of rows best."""
    linear, change, negligible = regression.linear, regression.change, regression.negligible
    columns = torch.cat([linear, terms], 1)
    both = torch.stack([each.T @ each for each in torch.cat([columns, change], 1).tensor_split(FOLDS)])
    others, width = both.sum(0) - both, columns.shape[1]

    def errors(count: int) -> Tensor:
        size = linear.shape[1] + count
        weights = change.new_zeros(FOLDS, len(both[0]), change.shape[1])
        weights[:, :size] = ridge_solve(others[:, :size, :size], others[:, :size, width:])
        weights[:, width:] = -torch.eye(change.shape[1])
        return (weights * (both @ weights)).sum(1).clamp(min=0) + negligible * len(change) / FOLDS

    counts = sorted({0, terms.shape[1], *(round(1.3**power) for power in range(16) if 1.3**power < terms.shape[1])})
    table = torch.stack([errors(count) for count in counts]) + 1e-300
    # The median over runs: one run that reaches far beyond the others is always predicted badly.
    ratios = (table / table[0]).median(1).values
    best = int((ratios.log().sum(-1) + 0.002 * torch.tensor(counts)).argmin())
    return counts[best] if ratios[best].min() < math.exp(-_WORTH - _LUCK / regression.evidence) else 0
