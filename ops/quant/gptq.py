"""Two ways to round a matrix to a grid: each group by itself, or so as to keep the matrix's output."""

import torch
from torch import Tensor

from ..backends import Backend
from .grids import Grid, round_groups

Choice = tuple[Tensor, Tensor, Tensor]  # codes [out, in], and scales and offsets [out, in / group]


def round_alone(grid: Grid, backend: Backend, rows: Tensor, units: Tensor) -> Choice:
    """Errors count for more in the large weights. Plain least squares would clip them, and they matter most."""
    values = rows.reshape(-1, grid.group).T.contiguous()
    sizes = values.abs()
    codes, scales, offsets = round_groups(backend, grid, values, sizes + sizes.mean(dim=0), units.flatten(1))
    return codes.short().T.reshape(rows.shape), scales.view(len(rows), -1), offsets.view(len(rows), -1)


class ErrorFeedback:
    """Rounds one input's weights after another, and lets the later ones make up for the errors, as GPTQ does.

    A row's error e costs e H eᵀ, where H is the sum of xᵀx over inputs x. With H = U diag(costs) Uᵀ and U unit upper
    triangular, that is Σⱼ costs[j] (e[j] + Σᵢ e[i] U[i, j])² over i < j, whose terms are made small in turn.
    """

    def __init__(self, grid: Grid, hessian: Tensor) -> None:
        self.grid = grid
        # The strongest inputs go first, while most others are left to make up for them. Groups stay together.
        strength = hessian.diagonal().view(-1, grid.group)
        self.groups = strength.sum(dim=1).argsort(descending=True, stable=True)
        within = strength[self.groups].argsort(dim=1, descending=True, stable=True)
        self.order = (self.groups[:, None] * grid.group + within).flatten()

        backwards = self.order.flip(0)  # which turns Cholesky's lower factor into an upper one
        lower, failed = torch.linalg.cholesky_ex(hessian[backwards[:, None], backwards])
        if failed or not lower.diagonal().isfinite().all():
            raise ValueError("the hessian must be finite and positive definite: add a little to its diagonal")
        roots = lower.diagonal().clone()
        self.costs = (roots / roots.max()).square().flip(0)
        self.feedback = lower.div_(roots).mT.flip(0, 1)  # Uᵀ

    def round(self, backend: Backend, rows: Tensor, units: Tensor) -> Choice:
        size = self.grid.group
        errors = rows.T[self.order]  # [in, out]: the weights, less their rounded values once they have them
        codes = torch.empty_like(errors, dtype=torch.int16)
        scales, offsets = rows.new_empty(2, len(self.groups), len(rows))
        for start, group in zip(range(0, len(errors), size), self.groups.tolist(), strict=True):
            here = slice(start, start + size)
            inside = self.feedback[here, here]
            owed = self.feedback[here, :start] @ errors[:start]
            wanted = errors[here] + torch.linalg.solve_triangular(inside, owed, upper=False, unitriangular=True)
            costs = self.costs[here, None].expand_as(wanted)
            rounded = round_groups(backend, self.grid, wanted, costs, units[:, :, group], inside)
            errors[here] -= rounded.values
            codes[self.order[here]] = rounded.codes.short()
            scales[group], offsets[group] = rounded.scales, rounded.offsets
        return codes.T.contiguous(), scales.T.contiguous(), offsets.T.contiguous()
