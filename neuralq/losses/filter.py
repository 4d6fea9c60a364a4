"""The adjoint of the resolvent (27): a causal first-order filter."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from neuralq.errors import InputError

_BLOCK = 16
_FORGOTTEN = -700.0  # the logarithm of a decay that leaves nothing, yet gives no infinities


class ResolventFilter(nn.Module):
    """z(t) = ∫ exp(-β(t - s)) y(s) ds from the first sample on, so that dz/dt = -βz + y.

    It is exact for a signal that is linear between samples or, with `hold`, constant. Its state lives
    in buffers, so a signal fed in chunks gives the same output as fed whole. Gradients flow within a chunk.
    """

    output: Tensor
    signal: Tensor
    time: Tensor

    def __init__(self, beta: float, *, hold: bool = False) -> None:
        super().__init__()
        if not 0 <= beta < math.inf:
            raise InputError(f"β is {beta}. Give a rate that is not negative.")
        self.beta, self.hold = beta, hold
        for name in ResolventFilter.__annotations__:
            self.register_buffer(name, torch.zeros(0, dtype=torch.float64))

    def reset(self) -> None:
        """Start again from zero."""
        self.output = self.signal = self.time = self.time.new_zeros(0)

    def forward(
        self,
        signal: Tensor,
        time: Tensor | None = None,
        *,
        period: float | None = None,
        starts: Tensor | None = None,
    ) -> Tensor:
        """Filter `signal[..., T, channels]`, sampled at `time[T]` or every `period`.

        The filter starts again from zero at the rows where `starts[T]` is true.
        """
        if (time is None) == (period is None) or signal.dim() < 2:
            raise InputError("Give a signal [..., rows, channels], and either its times or its period.")
        length, fresh = signal.shape[-2], not self.time.numel()
        if not length:
            return signal.clone()
        if time is None:
            steps = torch.full((length,), period or 0.0, dtype=torch.float64, device=signal.device)
            latest = steps.sum(0, keepdim=True) + (-steps[:1] if fresh else self.time)
        else:
            time = torch.as_tensor(time, dtype=torch.float64, device=signal.device)
            steps, latest = time.diff(prepend=time[:1] if fresh else self.time), time[-1:].clone()
        restart = torch.zeros_like(steps, dtype=torch.bool) if starts is None else starts.clone()
        restart[0] |= fresh
        steps = steps.masked_fill(restart, 0)
        if len(steps) != length or not steps.min() >= 0:
            raise InputError("The filter needs one time for each row, in increasing order. Call reset() to go back.")
        if fresh:
            self.output = self.signal = torch.zeros_like(signal[..., :1, :])
        before, now = self._weights(steps)
        log_decay = (-self.beta * steps).clamp(min=_FORGOTTEN).masked_fill(restart, _FORGOTTEN)
        output = _recur(log_decay, before, now, signal, self.output.to(signal), self.signal.to(signal))
        self.output, self.signal = output[..., -1:, :].detach().clone(), signal[..., -1:, :].detach().clone()
        self.time = latest
        return output

    def _weights(self, steps: Tensor) -> tuple[Tensor, Tensor]:
        """What a step adds for each unit of the sample before it, and of the sample at its end."""
        a = self.beta * steps
        small = a < 1e-3  # where the closed forms cancel
        whole = steps * torch.where(small, 1 - a / 2 * (1 - a / 3 * (1 - a / 4)), -torch.expm1(-a) / a)
        if self.hold:
            return whole, torch.zeros_like(whole)
        now = steps * torch.where(small, (1 - a / 3 * (1 - a / 4 * (1 - a / 5))) / 2, (a + torch.expm1(-a)) / a**2)
        return whole - now, now

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for name in ResolventFilter.__annotations__:  # the buffers take their shape from the signal
            if prefix + name in state_dict:
                setattr(self, name, state_dict[prefix + name].clone().to(self.time.device))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _recur(log_decay: Tensor, before: Tensor, now: Tensor, y: Tensor, z_start: Tensor, y_start: Tensor) -> Tensor:
    """z_k = decay_k z_{k-1} + before_k y_{k-1} + now_k y_k: a matrix product in blocks, then across them."""
    length = y.shape[-2]
    block = length if length <= 2 * _BLOCK else _BLOCK
    extra = -length % block
    log_decay, before, now = (pad(each, (0, extra)).view(-1, block) for each in (log_decay, before, now))
    y = (pad(y, (0, 0, 0, extra)) if extra else y).unflatten(-2, (-1, block))
    total = log_decay.cumsum(-1)
    decays = (total[:, :, None] - total[:, None, :]).clamp_(-70, 0).exp_().tril_()
    torch.threshold_(decays, 1e-30, 0)  # denormal numbers are slow
    weights = decays * now[:, None]
    weights[..., :-1].addcmul_(decays[..., 1:], before[:, None, 1:])
    z = weights.to(y.dtype) @ y
    inherited = before[:, :1].to(y.dtype) * torch.cat([y_start, y[..., :-1, -1, :]], -2)
    if len(total) > 1:
        ends = z[..., :-1, -1, :] + decays[:-1, -1, :1].to(y.dtype) * inherited[..., :-1, :]
        across = total[:-1, -1].clamp(min=_FORGOTTEN)
        ends = _recur(across, torch.zeros_like(across), torch.ones_like(across), ends, z_start, y_start)
        z_start = torch.cat([z_start, ends], -2)
    inherited = inherited + log_decay[:, :1].exp().to(y.dtype) * z_start
    return z.addcmul_(decays[..., :1].to(y.dtype), inherited[..., None, :]).flatten(-3, -2)[..., :length, :]
