"""This process's memory, on Linux. `getrusage` would count its parent's from before the fork."""

import re
from pathlib import Path


def resident(field: str = "VmRSS") -> int:
    """In bytes."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def peak() -> int:
    return resident("VmHWM")
