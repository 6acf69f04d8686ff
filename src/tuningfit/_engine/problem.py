"""Everything about a fit that does not depend on the responses."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from tuningfit._engine.box import Box
from tuningfit._engine.curve import Curve
from tuningfit._engine.grid import SKETCH_STIMULI, Grid, sobol
from tuningfit._engine.objective import Objective
from tuningfit._engine.targets import Targets

# A peak may stand this many times higher than the range of the unit's responses. Without a cap,
# the tail of a gigantic peak far from any stimulus fits an outlier.
PEAK_CAP = 30.0
_PROBES = 64


class Problem:
    """A float64 curve, a box that holds every unit's, and the grid to search it with.

    ``heights`` has each component's least peak height, or None where that is unknown.
    ``elements`` limits the size of temporary (unit, stimulus) arrays.
    """

    def __init__(
        self, curve: Curve, box: Box, heights: Sequence[float | None], elements: int
    ) -> None:
        self.curve, self.box, self.elements = curve, box, elements
        self._probes = box.locate(sobol(len(box.free), _PROBES, curve.example)).parameters
        values = curve.subset(SKETCH_STIMULI).values(self._probes)
        self.finite = bool(values.isfinite().all(2).all(0).any())
        self.heights = curve.example.new_tensor(
            [
                _unit_peak(component) if height is None else height
                for component, height in zip(values, heights, strict=True)
            ]
        )

    @cached_property
    def coarse_curve(self) -> Curve:
        """The curve in float32, unless the features' offset or scale is too much for that."""
        sketch = self.curve.subset(SKETCH_STIMULI)
        exact = sketch.values(self._probes).nan_to_num(0.0)
        single = sketch.to(torch.float32)
        rounded = single.linearise(self._probes.float())[len(single.slopes) :].nan_to_num(0.0)
        size = exact.abs().amax(2).clamp(min=self.heights[:, None] / PEAK_CAP)
        magnitudes = torch.cat([size.flatten(), (self.box.upper - self.box.lower).flatten()])
        magnitudes = magnitudes[magnitudes > 0]
        safe = ((rounded - exact).abs().amax(2) <= 1e-4 * size).all()
        safe &= ((magnitudes > 1e-6) & (magnitudes < 1e6)).all()
        if not safe:
            return self.curve
        return single if sketch is self.curve else self.curve.to(torch.float32)

    def grid(self, box: Box) -> Grid:
        """Return the grid for a batch's box."""
        return self._shared_grid if box is self.box else self._new_grid(box)

    @cached_property
    def _shared_grid(self) -> Grid:
        return self._new_grid(self.box)

    def _new_grid(self, box: Box) -> Grid:
        curve = self.coarse_curve
        return Grid(curve, box.to(curve.dtype), self.heights / PEAK_CAP, self.elements)

    def objective(self, box: Box, targets: Targets, lower: Tensor, upper: Tensor) -> Objective:
        """Return the objective, given the linear bounds (linear, unit) in the responses' unit."""
        open_below, open_above = lower.isinf().all(1), upper.isinf().all(1)
        plain = len(lower) == 2 and bool(
            (open_below[1] & open_above[1])
            & (open_below[0] | (lower[0] == 0).all())
            & (open_above[0] | (upper[0] == 0).all())
        )
        lower, upper = (targets.standardised(bound) for bound in (lower, upper))
        spread = targets.values.amax(1) - targets.values.amin(1)
        cap = PEAK_CAP * spread.clamp(min=1) / self.heights[:, None]
        # Only a side that is open gets the cap, and it leaves room beyond the other side.
        upper[:-1] = torch.where(upper[:-1].isinf(), lower[:-1].clamp(min=0) + cap, upper[:-1])
        lower[:-1] = torch.where(lower[:-1].isinf(), upper[:-1].clamp(max=0) - cap, lower[:-1])
        block = max(1, self.elements // (5 * self.curve.stimuli))
        return Objective(self.curve, box, targets, lower, upper, plain, block)


def _unit_peak(values: Tensor) -> float:
    """Return 1 if probes (probe, stimulus) show a peak of height 1 that moves, and otherwise 0."""
    heights, places = values.nan_to_num(0.0).abs().max(1)
    inner = values.nan_to_num(0.0).abs().topk(min(2, values.shape[1])).values
    distinct = (heights > 0.5) & (inner[:, 0] > inner[:, -1]) & (heights < 1 - 1e-4)
    return float(heights.max() <= 1 + 1e-9 and len(places[distinct].unique()) >= 3)
