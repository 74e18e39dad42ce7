"""Correcting a linear layer for the errors of those before it.

Its input is no longer what the float model gave it. So its weight moves, by least squares, to
where it gives the float model's result from the input that it does get. If that result is added
to a residual, it makes up for the residual's error too.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from qfx.passes import distributed
from qfx.passes.lockstep import Exact


class Drift:
    """For the layers that read one input. `Feedback.of` fills it in."""

    def __init__(self, exact: Sequence[Exact]) -> None:
        self._exact, self._sums = exact, torch.zeros(())
        self._solved: Tensor | None = None

    def rows(self, inputs: Sequence[Tensor], at_once: int) -> Iterator[Tensor]:
        """The inputs' rows as (1, row, input). Meanwhile it sums their products with the errors."""
        pending: list[tuple[Tensor, Tensor]] = []
        for left, (x, exact) in enumerate(zip(inputs, self._exact, strict=True), 1 - len(inputs)):
            pending.append(_weighed(x, exact))
            if not left or sum(len(rows) for rows, _ in pending) >= at_once:
                rows, errors = map(torch.cat, zip(*pending, strict=True))
                self._sums, pending = self._sums + rows.T @ errors, []
                yield rows[None]

    def solve(self, correlations: Tensor, sharded: bool) -> None:
        sums, (factor, failed) = (
            distributed.summed(self._sums, sharded),
            torch.linalg.cholesky_ex(correlations),
        )
        usable = not failed and bool(sums.isfinite().all())
        self._solved, self._exact = torch.cholesky_solve(sums, factor).T if usable else None, ()

    def corrected(self, weight: Tensor) -> Tensor:
        if self._solved is None:
            return weight
        weight, width = weight.float(), weight.shape[1]
        of_input, of_residual = self._solved[:width], self._solved[width:]
        return torch.addmm(weight + of_residual if len(of_residual) else weight, weight, of_input)


def _weighed(x: Tensor, exact: Exact) -> tuple[Tensor, Tensor]:
    """A norm will shrink a token with a huge residual, so its error counts for less."""
    x, errors = _flat(x), [_flat(exact.input) - _flat(x)]
    if exact.sum is None or exact.residual_error is None:
        return x, errors[0]
    sizes = _flat(exact.sum).norm(dim=1, keepdim=True)
    shares = (sizes.median() / sizes).nan_to_num(1).clamp(max=1)
    return x * shares, torch.cat([*errors, _flat(exact.residual_error)], 1) * shares


def _flat(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1]).float()
