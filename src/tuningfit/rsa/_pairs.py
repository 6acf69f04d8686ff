"""Check labelled RDMs, line them up by label, and list their pairs."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from tuningfit._warning import warn

SIDES = ("stimulus_a", "stimulus_b")
PAIR = "pair"


def square(rdms: Any) -> xr.DataArray:
    """Return RDMs over (..., stimulus_a, stimulus_b), with both sides in one order."""
    if not isinstance(rdms, xr.DataArray) or not {*SIDES} <= {*rdms.dims}:
        given = f"dims {rdms.dims}" if isinstance(rdms, xr.DataArray) else type(rdms).__name__
        raise TypeError(
            f"RDMs are a DataArray with the dims {SIDES}, not {given}. "
            "Make them with rsa.rdm, or label an array with rsa.from_array."
        )
    rdms = rdms.assign_coords(
        {side: rdms.get_index(side) for side in SIDES if side not in rdms.coords}
    )
    rdms = reordered(rdms, SIDES[1], rdms.get_index(SIDES[0]), "The rows and columns")
    if rdms.sizes[SIDES[0]] < 2 or np.isinf(rdms.values).any():
        raise ValueError("RDMs need at least 2 stimuli, and no infinite distance.")
    return rdms.transpose(..., *SIDES)


def reordered(values: xr.DataArray, dim: Hashable, wanted: pd.Index, what: str) -> xr.DataArray:
    """Put a dim in the order of these labels, which have to be its own."""
    own = values.get_index(dim)
    if dim in SIDES and not own.is_unique:
        raise ValueError(
            f"The stimulus {own[own.duplicated()].tolist()[0]!r} is there twice. Average its "
            "patterns first, as with responses.groupby('stimulus').mean()."
        )
    if own.equals(wanted):
        return values
    lone = own.difference(wanted, sort=False).tolist(), wanted.difference(own, sort=False).tolist()
    if any(lone) or len(own) != len(wanted):
        raise ValueError(
            f"{what} differ in {dim!r}: only one has {lone[1][:5]}, and only the other "
            f"{lone[0][:5]}. Select the same labels from both."
        )
    return values.isel({dim: own.get_indexer(wanted)})


def listed(rdms: xr.DataArray) -> xr.DataArray:
    """Return `square` RDMs as (..., pair), in the order of `numpy.triu_indices`."""
    side = rdms.shape[-1]
    rows, columns = np.triu_indices(side, 1)
    flat = rdms.values.reshape(*rdms.shape[:-2], side**2)
    values, lower = flat.take(rows * side + columns, -1), flat.take(columns * side + rows, -1)
    if not np.array_equal(values, lower):
        if (np.abs(values - lower) > 1e-4 * np.fmax.reduce(np.abs(values), None, initial=0)).any():
            raise ValueError("An RDM is not symmetric. Mirror it, or make an unused triangle NaN.")
        values = np.where(np.isnan(values), lower, values)
    coords = {n: c.variable for n, c in rdms.coords.items() if not {*SIDES} & {*c.dims}}
    return xr.DataArray(values.astype(float, copy=False), coords, [*rdms.dims[:-2], PAIR])


def listed_alike(first: Any, second: Any) -> tuple[xr.DataArray, xr.DataArray]:
    """List two sets of RDMs, with every dim that they share in one order."""
    first, second = square(first), square(second)
    for dim in first.dims:
        if dim in second.dims:
            second = reordered(second, dim, first.get_index(dim), "The two sets of RDMs")
    for name, labels in first.coords.items():  # which may be all that tells the stimuli apart
        if (
            labels.dims == SIDES[:1]
            and name in second.coords
            and not labels.variable.equals(second[name].variable)
        ):
            raise ValueError(
                f"The two sets of RDMs disagree on {name!r}. If that names the stimuli, make it "
                f"their label, as in responses.set_index(stimulus={str(name)[:-2]!r}). "
                "If not, drop it."
            )
    return listed(first), listed(second)


def warn_undefined(undefined: xr.DataArray, what: str) -> None:
    """Say how many results are NaN though their inputs are not, and where the first is."""
    if undefined.any():
        place = np.unravel_index(undefined.values.argmax(), undefined.shape)
        labels = {
            d: undefined[d].values.tolist()[i] for d, i in zip(undefined.dims, place, strict=True)
        }
        where = f" The first is at {labels}." if labels else ""
        warn(f"{int(undefined.sum())} of {undefined.size} {what}.{where}")
