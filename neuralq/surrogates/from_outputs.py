"""A surrogate from outputs: a regression on the past.

It predicts each step from all that came before, so feedback, drift and sensor noise do not bias it.
"""

import torch
from torch import Tensor

from neuralq.data.motion import change
from neuralq.data.regression import standardise, unexplained, with_constant
from neuralq.data.rows import Rows
from neuralq.surrogates.bank import Tap, read, settling_rows
from neuralq.surrogates.fitting import Fitter, Identified
from neuralq.surrogates.probing import smooth, smoothed, smoothing_gain
from neuralq.surrogates.structure import Structure, choose_modest, choose_structures, room_in
from neuralq.surrogates.sums import Sums, typical_length

_UNSEEN = 0.3  # where a smooth input cannot tell, the witness's extra weights are about this share of the lean ones
_FAINT = 1e-3  # the share of a smooth signal's variance below which a pattern in it is not trusted
_SETTLING = 10  # spans, in which smoothing forgets its start


def from_outputs(fitter: Fitter) -> Identified:
    model, rows, n, m = fitter.model, fitter.rows, fitter.n, fitter.m
    modest = not fitter.probing.surprises.all()
    span = fitter.span = fitter.probing.span if modest else 1
    calm = smoothed(rows, fitter.is_angle, span)
    structures = _structures(fitter, calm, modest)
    lean = [structure.taps(n) for structure in structures]
    richer = [each.widened() if modest else each.richer(room_in(rows)) for each in structures]
    rich = [{*taps, *each.taps(n)} for taps, each in zip(lean, richer, strict=True)]
    speeds = [Tap(i, 0) for i, structure in enumerate(structures) if structure.lags or structure.span]
    acting = [Tap(n + i, min(each.delays[i] for each in structures)) for i in range(m)]
    fitter.lay_out(every := [*speeds, *acting, *set().union(*rich)])
    settling = min(settling_rows(fitter.bank.taps) + _SETTLING * (span - 1), typical_length(rows) // 3)
    steps = fitter.sample(settling)
    fitter.choose_terms(steps, fitter.columns_of(set().union(*lean)), [*speeds, *acting], modest)
    # The taps hold a filter against noise and drift. A term must pass through its like, or its steady effect is wrong.
    spans = sorted({tap.span for taps in lean for tap in taps} - {1}, reverse=True)[::2]
    tails = [Tap(n + m + term, 1, each) for term in range(len(model.terms)) for each in spans]
    fitter.lay_out([*every, *tails])
    columns, moved = fitter.table(rows, steps)
    _weigh(fitter, lean, rich, fitter.term_columns(tails), settling, columns.var(0) if modest else None)
    errors, witnessed = (moved - columns @ weights[0] for weights in (model.lean, model.witness))
    tables, model.sensed = fitter.tables(steps, columns, moved, errors), torch.ones_like(model.sensor)
    speed = change(rows, steps, 1, fitter.is_angle)
    bends = speed - change(rows, steps - 1, 1, fitter.is_angle)
    if modest:
        blind = unexplained(with_constant(standardise(torch.cat([tables.past, tables.terms], 1))), moved)
        share = (errors.square().mean(0) / blind.square().mean(0).clamp(min=1e-300)).min()
        model.misfit = torch.stack([share.sqrt(), share.new_tensor(fitter.probing.band)])
    if (
        span > 1
    ):  # smoothing took the sensor's noise out, and most of the plant's; a third difference has 20 of the first
        model.sensor = bends.diff(dim=0)[steps.diff() == 1].std(0) / 20**0.5
        errors = witnessed / smoothing_gain(span)
    # Runs must not start at speeds that are mostly noise.
    return fitter.conclude(tables, errors, calm if (bends.std(0) > speed.std(0) / 2).any() else rows, settling)


def _structures(fitter: Fitter, calm: Rows, modest: bool) -> list[Structure]:
    rows, is_angle, span = fitter.rows, fitter.is_angle, fitter.span
    angles = rows.states[:, fitter.model.circles]
    always = torch.cat([fitter.model.offsets(rows.states), angles.sin(), angles.cos()], 1)
    if not modest:
        return choose_structures(rows, is_angle, always)
    signs = read([Tap(i, 0) for i in range(fitter.n)], rows, torch.arange(len(rows)), is_angle).sign()
    return choose_modest(calm, is_angle, smooth(always, rows, span), smooth(signs, rows, span), _SETTLING * (span - 1))


def _weigh(
    fitter: Fitter,
    lean: list[list[Tap]],
    rich: list[set[Tap]],
    terms: list[int],
    settling: int,
    variances: Tensor | None,
) -> None:
    """One pass over the log gives every model. Given the columns' `variances`, extra weights get a prior."""
    model, signals = fitter.model, fitter.signals()
    used = torch.tensor([*fitter.columns_of(set().union(*rich)), *terms])
    place = {column: i for i, column in enumerate(used.tolist())}

    def equations(rows: Rows, places: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        columns, moved = fitter.table(rows, places)
        return (columns := columns[:, used]), columns, moved

    def within(taps: list[Tap] | set[Tap], others: list[int]) -> Tensor:
        return torch.tensor([place[column] for column in [*fitter.columns_of(taps), *others]])

    carried = 12 * settling_rows(fitter.bank.taps) + 4 * _SETTLING * fitter.span
    sums = fitter.add_up(equations, len(signals), settling, carried)
    shape = (1 + len(sums.gram), len(signals), fitter.n)
    model.lean, model.witness, plain = (sums.gram.new_zeros(shape) for _ in range(3))
    for i in range(fitter.n):
        own, prior = Sums(sums.gram, sums.cross[..., i, None]), None
        plain[:, used, i] = own.solve(within(lean[i], []))[..., 0]
        model.lean[:, used, i] = own.solve(within(lean[i], terms))[..., 0]
        if variances is not None:
            sizes = (model.lean[0, used, i].abs() * (signals[used] == signals[used, None])).amax(1)
            prior = torch.stack([_FAINT * sums.gram[:, 0, 0].sum() * variances[used], _UNSEEN * sizes])
            prior[0, within(lean[i], terms)] = 0
        model.witness[:, used, i] = own.solve(within(rich[i], terms), prior)[..., 0]
    model.plain = plain[:1].clone()
