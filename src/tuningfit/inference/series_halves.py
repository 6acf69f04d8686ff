"""Split what time series say of each stimulus into two independent halves.

An estimate plus and minus fresh noise of its own covariance gives two that are independent, each
with twice that covariance. The fresh noise is made of the unit's own residuals, shuffled.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tuningfit._engine.autoregression import coloured, variance_of_sum
from tuningfit._engine.frame import Frame
from tuningfit._engine.glm import LEAST_FREEDOM, Glms, glms_for
from tuningfit._engine.targets import Observations
from tuningfit.fitting.measurements import Measurements
from tuningfit.fitting.scan import Scan
from tuningfit.inference.halves import z_score
from tuningfit.inference.reversals import Split
from tuningfit.observation import LONGEST_DELAY

_LEAST_NOISE = 1e-5  # as a share of the series' spread, to stay clear of rounding
_CORRELATION_COST = 5  # an estimated correlation divides the degrees of freedom by about this
_SCREENED_UNITS, _DELAY_UNITS = 2048, 128


def design_glms(measurements: Measurements, scan: Scan, stimulus: Tensor) -> tuple[Glms, float]:
    """Return the GLMs, and their HRF's delay: as given, or what fits responsive units best."""
    delay: Any = scan.observation.delay
    if isinstance(delay, str):
        delay = _best_delay(measurements, scan, stimulus) if measurements.units.size else 0.0
    delay = 0.0 if delay is None else float(np.nanmedian(delay))
    glms = glms_for(scan.designs(stimulus, [delay])[0])
    frame, _ = next(scan.frames(stimulus.new_ones(1, measurements.observations).double()))
    if glms(frame).freedom < LEAST_FREEDOM:
        raise ValueError(
            f"classify needs {LEAST_FREEDOM} more volumes than stimuli and nuisance terms, "
            f"but has {glms(frame).freedom}. Add runs that repeat the stimuli, or bin the features."
        )
    return glms, delay


def _best_delay(measurements: Measurements, scan: Scan, stimulus: Tensor) -> float:
    size = measurements.units.size
    sample = np.linspace(0, size - 1, min(size, _SCREENED_UNITS)).astype(int)
    values, weights = scan.series(Observations(*measurements.take(sample, stimulus.device), None))
    frame, units = max(scan.frames(weights), key=lambda pair: len(pair[1]) * pair[0].count)
    cleaned = functional.normalize(frame.clean(values[units]), dim=1, eps=1e-300)
    cleaned = cleaned[cleaned.any(1)]
    delays = np.linspace(-LONGEST_DELAY, LONGEST_DELAY, 25).tolist()
    glms = (glms_for(design)(frame) for design in scan.designs(stimulus, delays))
    misfits = torch.stack([glm.residuals(cleaned).square().sum(1) for glm in glms]).clamp(min=1e-12)
    responsive = misfits.amin(0).argsort()[:_DELAY_UNITS]
    # A weak prior, for data that do not tell.
    costs = misfits[:, responsive].log().sum(1) * frame.freedom + misfits.new_tensor(delays) ** 2
    return delays[int(costs.argmin())]


def split_series(observations: Observations, scan: Scan, glms: Glms, stimuli: int) -> Split:
    series, weights = scan.series(observations)
    means, precision = (series.new_zeros(2, stimuli, len(series)) for _ in range(2))
    groups: list[tuple[Frame, Tensor, Tensor, Tensor]] = []
    for frame, units in scan.frames(weights):
        glm = glms(frame)
        if glm.freedom < LEAST_FREEDOM:
            continue
        cleaned = functional.normalize(frame.clean(series[units]), dim=1, eps=1e-300)
        residuals = glm.residuals(cleaned)
        variance, correlation = glm.noise(residuals)
        variance.clamp_(min=_LEAST_NOISE**2 / frame.count)
        seen = frame.seen.nonzero()[:, 0]
        shuffled = seen[torch.tensor(np.random.default_rng(0).permutation(len(seen)))]
        white = functional.normalize(residuals, dim=1, eps=1e-300)[:, shuffled] * len(seen) ** 0.5
        fresh = torch.zeros_like(cleaned).index_copy_(1, seen, white).T
        fresh = glm.inverse @ coloured(fresh, correlation, frame.linked) * variance.sqrt()
        estimate = glm.inverse @ cleaned.T
        means[..., units] = torch.stack([estimate + fresh, estimate - fresh])
        spread = glm.inverse.square().sum(1)
        precision[..., units] = torch.where(glm.design.any(0), 1 / spread, 0.0)[:, None]
        groups.append((frame, units, 2 * variance, correlation))

    def test(contrasts: Tensor, half: int) -> np.ndarray:
        t, freedom = torch.zeros_like(contrasts[:, 0]), torch.ones_like(contrasts[0, 0])
        for frame, units, variance, correlation in groups:
            glm, own = glms(frame), contrasts[..., units]
            sums = glm.inverse.T @ own
            spread = variance_of_sum(sums.transpose(0, 1), correlation, frame.linked) * variance
            estimable = (glm.design.T @ sums - own).norm(dim=1) <= 1e-3 * own.norm(dim=1)
            t[:, units] = (own * means[half][:, units]).sum(1) / spread.sqrt() * estimable
            freedom[units] = glm.freedom / (1 if frame.white else _CORRELATION_COST)
        z = z_score(t, freedom)
        return np.stack([z, z, t.cpu().numpy()])

    return Split(means, precision, np.ones(len(series)), test)
