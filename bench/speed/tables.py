"""The results of `bench.speed` as Markdown tables and as a chart."""

import statistics
from collections.abc import Sequence
from pathlib import Path

import torch

from bench.speed.contenders import CONTENDERS
from bench.speed.kernels import PEAK_WORK

Results = dict[str, dict[str, dict]]


def cpu_name() -> str:
    features = torch.cpu.get_capabilities()
    vnni = "VNNI" if features.get("avx512_vnni") or features.get("avx_vnni") else "no VNNI"
    return f"{features.get('cpu_name', 'a CPU')}, {vnni}, {torch.get_num_threads()} threads"


def ratios(own: Sequence[float], theirs: Sequence[float]) -> list[float]:
    """Another contender's time over one's own, in each round that both had."""
    return [a / b for a, b in zip(theirs, own, strict=False)]


def gain(own: Sequence[float], theirs: Sequence[float]) -> str:
    """The median of the rounds' ratios, and their quartiles."""
    found = ratios(own, theirs)
    return "{1:.2f}× ({0:.2f}–{2:.2f})".format(*statistics.quantiles(found)) if found[1:] else ""


def _latency(facts: dict, ours: dict, key: str) -> str:
    if key not in facts:
        return ""
    text = f"{statistics.median(facts[key]) * 1e3:.1f}"
    if facts is ours or len(facts[key]) != len(ours.get(key, ())):
        return text
    return f"{text}, {gain(ours[key], facts[key])}"


def _seconds(facts: dict) -> str:
    times = facts.get("seconds", ())
    spread = f" ({min(times):.1f}–{max(times):.1f})" if len(times) > 1 else ""
    return f"{statistics.median(times):.1f}{spread}" if times else "failed" * ("failure" in facts)


def _number(facts: dict, key: str, unit: float, digits: int = 1) -> str:
    return f"{facts[key] / unit:.{digits}f}" if facts.get(key) else ""


def _table(head: str, rows: list[list[str]]) -> list[str]:
    cells = [head.split("|"), ["---"] * (head.count("|") + 1), *rows]
    return [*(f"| {' | '.join(row)} |" for row in cells), ""]


def _contenders(rows: dict[str, dict]) -> list[str]:
    cells = [
        [
            name,
            *(_latency(facts, rows.get("qfx", {}), f"latency{size}") for size in (1, 8)),
            *(_number(facts, "sqnr", 1), _number(facts, "top1", 0.01), _seconds(facts)),
            *(_number(facts, "memory", 1e6, 0), _number(facts, "size", 1e6)),
        ]
        for name in CONTENDERS
        if (facts := rows.get(name))
    ]
    return _table("|batch 1, ms|batch 8, ms|SQNR, dB|top-1|to a model, s|peak MB|file MB", cells)


def _room(results: Results) -> list[str]:
    cells = []
    for model, rows in results.items():
        if "peak" in rows:
            ours = rows["qfx"]
            own = ours["multiply_adds"] / statistics.median(ours["latency1"])
            peak = PEAK_WORK / statistics.median(rows["peak"]["latency1"])
            rates = f"{own / 1e9:.0f}", f"{peak / 1e9:.0f}", f"{own / peak:.0%}"
            cells.append([model, *rates, f"{ours['in_kernels']:.0%}"])
    return _table("|qfx, 10⁹ a second|the CPU's peak|share of it|time in int8 kernels", cells)


def markdown(results: Results) -> str:
    lines = []
    for model, rows in results.items():
        base = rows.get("pytorch", {})
        facts = f"{base.get('cpu', cpu_name())}; {base.get('samples', 'no')} evaluation samples."
        lines += [f"### {model}", "", facts, "", *_contenders(rows)]
    return "\n".join([*lines, "### Int8 multiply-adds at batch 1", "", *_room(results)])


def chart(results: Results, path: Path) -> None:
    """Speed at batch 1, relative to PyTorch's float."""
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(1, len(results), figsize=(11, 2.9), sharey=True, squeeze=False)
    names = [name for name in CONTENDERS if not name.startswith("qfx-")]
    colours = {"float": "#b8bec8", "qfx": "#2563b0"}
    for axis, (model, rows) in zip(axes[0], results.items(), strict=True):
        for place, name in enumerate(names):
            if "latency1" in rows.get(name, {}):
                times = rows[name]["latency1"], rows["pytorch"]["latency1"]
                speed = statistics.median(ratios(*times))
                bar = axis.barh(-place, speed, color=colours.get(CONTENDERS[name].kind, "#7c8798"))
                axis.bar_label(bar, [f"{speed:.1f}×"], padding=2, fontsize=8)
        axis.set(title=model, xticks=[], xmargin=0.25)
        axis.set_yticks([-place for place in range(len(names))], names)
        axis.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, bbox_inches="tight", facecolor="white", metadata={"Date": None})
