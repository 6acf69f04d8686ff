"""Recurrences through time with written gradients, which take a third of autograd's operations.

Every argument has networks on its first axis, and sequences are (network, frame, movie, unit).
The state starts at zero.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

aten = torch.ops.aten
_EPSILON = 1e-5  # as in torch.nn.LayerNorm


class _Scan(torch.autograd.Function):
    """`forward` returns the output, and then whatever else `backward` needs."""

    forgets = 1  # how many of the first arguments `backward` does without

    @classmethod
    def run(cls, *arguments: Tensor) -> Tensor:
        """Scan one network, or under `torch.vmap` all of them at once."""
        return cls.apply(*(argument[None] for argument in arguments))[0].squeeze(0)

    @classmethod
    def setup_context(cls, ctx: Any, inputs: Sequence[Tensor], output: Sequence[Tensor]) -> None:
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[cls.forgets :], *output)

    @classmethod
    def vmap(cls, info: Any, in_dims: Sequence[int | None], *args: Tensor) -> Any:
        stacked = [
            a.expand(info.batch_size, *a.shape) if dim is None else a.movedim(dim, 0)
            for a, dim in zip(args, in_dims, strict=True)
        ]
        found = cls.apply(*(argument.flatten(0, 1) for argument in stacked))
        return tuple(part.unflatten(0, (info.batch_size, -1)) for part in found), (0,) * len(found)


def _swapped(sequence: Tensor) -> Tensor:
    """Copy with networks and frames exchanged. Steps need the one order, products the other."""
    return sequence.transpose(0, 1).clone(memory_format=torch.contiguous_format)


def _by_weight(pulled: Tensor, hidden: Tensor) -> Tensor:
    """Return the gradient of a recurrent matrix, given that of its products."""
    return pulled[:, 1:].flatten(1, 2).mT @ hidden[:, :-1].flatten(1, 2)


class ElmanScan(_Scan):
    """``h = relu(drive + weight @ h)``"""

    @staticmethod
    def forward(drive: Tensor, weight: Tensor) -> tuple[Tensor]:
        hidden, matrix = _swapped(drive), weight.mT.contiguous()
        hidden[0].relu_()
        for before, now in pairwise(hidden.unbind()):
            now.baddbmm_(before, matrix).relu_()
        return (_swapped(hidden),)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, seed: Tensor) -> tuple[Tensor, Tensor]:
        weight, hidden = ctx.saved_tensors
        pulled, later = _swapped(seed), None
        for now, active in zip(pulled.unbind()[::-1], hidden.sign().unbind(1)[::-1], strict=True):
            later = (now if later is None else now.baddbmm_(later, weight)).mul_(active)
        pulled = _swapped(pulled)
        return pulled, _by_weight(pulled, hidden)


class LSTMScan(_Scan):
    """An LSTM whose drive has the gates in torch's order: input, forget, candidate, output."""

    @staticmethod
    def forward(drive: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        gates, matrix = _swapped(drive), weight.mT.contiguous()
        enter, forget, candidate, show = (gate.unbind() for gate in gates.chunk(4, -1))
        hidden = drive.new_empty(len(gates), *enter[0].shape)
        memory = drive.new_zeros(len(gates) + 1, *enter[0].shape)
        outputs, kept = hidden.unbind(), memory.unbind()
        # One sigmoid serves all gates, since tanh(x) = 2 sigmoid(2 x) - 1.
        gates.chunk(4, -1)[2].mul_(2)
        matrix = (matrix.unflatten(-1, (4, -1)) * _doubling(drive)).flatten(-2)
        for frame, now in enumerate(gates.unbind()):
            (now.baddbmm_(outputs[frame - 1], matrix) if frame else now).sigmoid_()
            new = torch.addcmul(-enter[frame], forget[frame], kept[frame], out=kept[frame + 1])
            new.addcmul_(enter[frame], candidate[frame], value=2)
            torch.tanh(new, out=outputs[frame]).mul_(show[frame])
        return _swapped(hidden), gates.transpose(0, 1), memory.transpose(0, 1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, seed: Tensor, *_: None) -> tuple[Tensor, Tensor]:
        weight, hidden, gates, memory = ctx.saved_tensors
        gates, memory = gates.transpose(0, 1), memory.transpose(0, 1)
        enter, forget, candidate, show = gates.chunk(4, -1)
        squashed = memory[1:].tanh()
        partners = torch.cat([2 * candidate - 1, memory[:-1], 4 * enter, squashed], -1)
        pulled = aten.sigmoid_backward(partners, gates)
        by_memory, by_output = pulled.unflatten(-1, (4, -1)).split([3, 1], -2)
        by_frame = [_swapped(seed), aten.tanh_backward(show, squashed), forget]
        by_frame = [*(part[..., None, :] for part in by_frame), by_memory, by_output, pulled]
        carried, later = torch.zeros_like(by_frame[0][0]), None
        for output, through, kept, inner, outer, now in zip(
            *(part.unbind()[::-1] for part in by_frame), strict=True
        ):
            if later is not None:
                output[..., 0, :].baddbmm_(later, weight)
            outer.mul_(output)
            inner.mul_(carried.addcmul_(output, through))
            carried.mul_(kept)
            later = now
        pulled = _swapped(pulled)
        return pulled, _by_weight(pulled, hidden)


def _doubling(like: Tensor) -> Tensor:
    """Return the column (1, 1, 2, 1), without a copy from the host."""
    return 1 + (torch.arange(4, device=like.device) == 2)[:, None].to(like.dtype)


class NormalisedScan(_Scan):
    """``h = relu(gain * z / |z| + shift)``, where ``z = matrix @ input + bias + weight @ h``.

    Such networks are narrow, so memory is (frame, network, unit, movie) from layer to layer, which
    lets sums over units vectorise. To keep it so, the input's product is made here.
    """

    forgets = 0

    @staticmethod
    def forward(inputs: Tensor, matrix: Tensor, weight: Tensor, *vectors: Tensor) -> Any:
        bias, gain, shift = (_spread(part, inputs) for part in vectors)
        normals = (matrix @ _turned(inputs)).add_(bias)
        hidden, state = torch.empty_like(normals), torch.zeros_like(bias)
        scales = torch.empty_like(normals[:, :, :1])
        floor = bias.new_full((), _EPSILON * weight.shape[1])
        for now, scale, output in zip(normals, scales, hidden, strict=True):
            now.baddbmm_(weight, state)
            now.mul_(torch.sum(now * now, 1, keepdim=True, out=scale).add_(floor).rsqrt_())
            state = torch.addcmul(shift, now, gain, out=output).relu_()
        return tuple(map(_turned, (hidden, normals, scales)))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, seed: Tensor, *_: None) -> tuple[Tensor | None, ...]:
        inputs, matrix, weight, _bias, gain, _shift, *saved = ctx.saved_tensors
        hidden, normals, scales = map(_turned, saved)
        pulled = _turned(seed).clone(memory_format=torch.contiguous_format)
        gain, back = _spread(gain, seed), weight.mT.contiguous()
        later, by_gain, by_shift = gain.new_zeros(3, *gain.shape)
        for now, output, normal, scale in zip(
            *(part.unbind()[::-1] for part in (pulled, hidden, normals, scales)), strict=True
        ):
            aten.threshold_backward.grad_input(now.baddbmm_(back, later), output, 0, grad_input=now)
            by_shift += now
            by_gain.addcmul_(now, normal)
            along = (now.mul_(gain) * normal).sum(1, keepdim=True)
            later = now.addcmul_(normal, along, value=-1).mul_(scale)
        return (
            _turned(matrix.mT @ pulled) if ctx.needs_input_grad[0] else None,
            (pulled @ _turned(inputs).mT).sum(0),
            (pulled[1:] @ hidden[:-1].mT).sum(0),
            *(part.sum(2) for part in (pulled.sum(0), by_gain, by_shift)),
        )


def _turned(sequence: Tensor) -> Tensor:
    """View (network, frame, movie, unit) as (frame, network, unit, movie), or the reverse."""
    return sequence.permute(1, 0, 3, 2)


def _spread(values: Tensor, sequence: Tensor) -> Tensor:
    """Repeat (network, unit) for each movie, which is faster to use than to broadcast."""
    return values[..., None].expand(-1, -1, sequence.shape[2]).contiguous()
