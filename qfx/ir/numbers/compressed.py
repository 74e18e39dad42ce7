"""A quantized constant, with its grid."""

import dataclasses

from torch import Tensor

from qfx.ir.numbers.grid import Grid


@dataclasses.dataclass(frozen=True, eq=False)
class Compressed:
    """A weight as it is stored.

    Attributes:
        data: Its quantized values, as `grid.format.pack` gives them.
        shape: That of those values.
        swapped: Whether the weight is the transpose of the matrix that is stored.
    """

    data: Tensor
    shape: tuple[int, ...]
    grid: Grid
    swapped: bool = False

    def values(self) -> Tensor:
        """The stored values, one in each element."""
        return self.grid.format.unpack(self.data, self.shape)

    def reals(self) -> Tensor:
        reals = self.grid.dequantize(self.values())
        return reals.T if self.swapped else reals

    def on(self, grid: Grid) -> Tensor:
        """Its values on a grid of the same format, whose scales may have been widened."""
        same = grid.scale.equal(self.grid.scale) and grid.zero_point.equal(self.grid.zero_point)
        return self.values() if same else grid.quantize(self.reals())

    def transposed(self) -> "Compressed":
        """The transpose of a matrix, with no copy."""
        return dataclasses.replace(self, swapped=not self.swapped)

    def settled(self) -> "Compressed":
        """The same weight, stored in its own order. Only packed values are copied for that."""
        if not self.swapped:
            return self
        grid = self.grid
        if grid.axis is not None:
            scale, zero_point = grid.scale.t().contiguous(), grid.zero_point.t().contiguous()
            grid = dataclasses.replace(grid, scale=scale, zero_point=zero_point, axis=1 - grid.axis)
        return Compressed(grid.format.pack(self.values().T), self.shape[::-1], grid)
