"""The quantiser's one sequential loop, for `host.native`."""

import numpy as np
from numpy.typing import NDArray

from twinmac.host.jit import float_kernel
from twinmac.quantize import CANDIDATES, KERNEL_CHANNELS
from twinmac.spec.layout import GROUP

Floats = NDArray[np.float32]


@float_kernel
def round_group(
    values: Floats,
    feedback: Floats,
    costs: Floats,
    steps: Floats,
    limits: Floats,
    weights: NDArray[np.int8],
    sub_scales: NDArray[np.int8],
    scratch: Floats,
) -> int:
    """Fill `weights` and `sub_scales` from `values [GROUP, channels]`.

    `limits` are the least weight, the greatest, and the greatest sub-scale. A candidate sub-scale
    is the group's largest value times one of `steps`. A lane of `scratch` is one candidate of one
    channel: long loops over lanes are what LLVM vectorises.
    """
    one, channels, candidates = np.float32(1), KERNEL_CHANNELS, CANDIDATES
    low, high, limit = limits[0], limits[1], limits[2]
    scale, loss, wanted, target, errors = (
        scratch[0],
        scratch[1],
        scratch[2],
        scratch[3],
        scratch[4:],
    )
    lanes = channels * candidates
    for first in range(0, values.shape[1], channels):
        count = min(channels, values.shape[1] - first)
        for n in range(count):
            peak = np.float32(0)
            for value in values[:, first + n]:
                peak = value if abs(value) > abs(peak) else peak
            for c in range(candidates):
                nearest = min(max(np.rint(peak * steps[c]), -limit), limit)
                scale[n * candidates + c] = nearest if nearest != 0 else one

        loss[:] = 0
        for k in range(GROUP):
            for n in range(count):
                value = values[k, first + n]
                for c in range(candidates):
                    wanted[n * candidates + c] = target[n * candidates + c] = value
            for j in range(k):
                share = feedback[k, j]
                for i in range(lanes):
                    target[i] += share * errors[j, i]
            cost = costs[k]
            for i in range(lanes):
                rounded = min(max(np.rint(target[i] / scale[i]), low), high) * scale[i]
                loss[i] += cost * (target[i] - rounded) ** 2
                errors[k, i] = wanted[i] - rounded

        for n in range(count):
            best = n * candidates + np.argmin(loss[n * candidates : (n + 1) * candidates])
            sub_scales[first + n] = scale[best]
            for k in range(GROUP):
                rounded = values[k, first + n] - errors[k, best]
                weights[k, first + n] = np.rint(rounded / scale[best])
    return 0
