"""The facts about a GPU that kernels and tiles depend on."""

import dataclasses
import functools

import torch
from triton.backends.compiler import GPUTarget

from qfx.ir.types import Handle


@dataclasses.dataclass(frozen=True)
class Gpu:
    """A GPU, which need not be on this machine.

    Attributes:
        architecture: Such as "sm_90" or "gfx942", or "interpreter".
        processors: How many multiprocessors or compute units it has.
        shared: The bytes of shared memory that one program may use.
    """

    architecture: str
    processors: int = dataclasses.field(repr=False)  # A kernel's `repr` is its key on disk.
    shared: int = dataclasses.field(repr=False)

    @staticmethod
    @functools.cache
    def of(device: torch.device) -> "Gpu":
        if device.type != "cuda":
            return Gpu("interpreter", 2, 2**20)
        facts: Handle = torch.cuda.get_device_properties(device)
        if torch.version.hip:
            return Gpu(facts.gcnArchName.partition(":")[0], facts.multi_processor_count, 2**16)
        name = f"sm_{facts.major}{facts.minor}"
        return Gpu(name, facts.multi_processor_count, facts.shared_memory_per_block_optin)

    @property
    def interpreted(self) -> bool:
        return self.architecture == "interpreter"

    @property
    def nvidia(self) -> bool:
        return self.architecture.startswith("sm_")

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability, such as 90, and otherwise 0."""
        return int(self.architecture[3:]) if self.nvidia else 0

    @property
    def target(self) -> GPUTarget:
        if self.nvidia:
            return GPUTarget("cuda", self.capability, 32)
        return GPUTarget("hip", self.architecture, self.lanes)

    @property
    def lanes(self) -> int:
        """The threads of a warp."""
        return 64 if self.architecture.startswith("gfx9") else 32

    @property
    def overlaps_launches(self) -> bool:
        """Whether it has programmatic dependent launch."""
        return self.capability >= 90

    @property
    def exact_product(self) -> str:
        """How `tl.dot` keeps all the bits of float32."""
        return "tf32x3" if self.nvidia else "ieee"

    @property
    def formats(self) -> tuple[torch.dtype, ...]:
        """The 8-bit types that its matrix units multiply."""
        if self.architecture.startswith("gfx94"):
            return torch.int8, torch.float8_e4m3fnuz
        if self.interpreted or self.capability >= 89 or self.architecture[:5] in ("gfx95", "gfx12"):
            return torch.int8, torch.float8_e4m3fn, torch.float8_e5m2
        return (torch.int8,)
