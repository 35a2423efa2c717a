"""Turns the figures of steps.py into its tables."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from processes import Figures

_HIDDEN = ("per_second", "busiest_generator", "least_us", "upload_us", "queue_us", "download_us")


class Ratio(NamedTuple):
    """One row's figure over another's. A floor is the most that is acceptable."""

    label: str
    row: str
    other: str
    figure: str = "p50_us"
    floor: float | None = None
    target: float | None = None


RATIOS = [
    Ratio("a step: Python over C++", "step python", "step cpp", floor=1.6, target=1.25),
    Ratio("after a pause, over back to back: C++", "paused cpp", "step cpp", floor=1.3, target=1.1),
    Ratio("the same: Python", "paused python", "step python", floor=1.3, target=1.1),
    Ratio("traced over untraced: C++", "traced cpp", "untraced cpp", floor=1.05, target=1.05),
    Ratio("the same: Python", "traced python", "untraced python", floor=1.05, target=1.05),
    Ratio(
        "a batch of caches: Python over C++", "batch python", "batch cpp", floor=1.5, target=1.15
    ),
    Ratio("the same, with attend_many()", "many python", "batch cpp"),
    *(
        Ratio(
            f"a token at batch {batch}: {way} over local",
            f"model {batch} {way}",
            f"model {batch} local",
            "token_ms",
            *limits,
        )
        for batch, limits in ((1, (1.5, 1.15)), (8, (2, 1.3)))
        for way in ("tcp", "ipc")
    ),
    Ratio("its prompt: tcp over local", "model 1 tcp", "model 1 local", "prompt_ms", 8, 4),
    Ratio("its prompt: ipc over local", "model 1 ipc", "model 1 local", "prompt_ms"),
    Ratio("a large request: Python over C++", "large python", "large cpp", floor=2, target=1.3),
    Ratio("the same: C++ over bare", "large cpp", "large bare", floor=1.5, target=1.15),
    Ratio("a large step over a large request: C++", "prompt cpp", "large cpp"),
    Ratio("the same: Python", "prompt python", "large python"),
    Ratio("a shared context, a token: attnd over local", "shared tcp", "shared local", "token_ms"),
    Ratio("the same, its memory", "shared tcp", "shared local", "context_mib"),
]


def row(name: str, figures: Figures) -> str:
    shown = ((key, value) for key, value in figures.items() if key not in _HIDDEN)
    return f"{name:18} " + ", ".join(f"{key} {_number(value)}" for key, value in shown)


def profile(rows: Mapping[str, Figures]) -> Iterator[str]:
    """Says where each step's time goes."""
    columns = "p50", "kernel", "rest of server", "Python client", "the rest"
    yield f"{'where the time goes, in us':28}" + "".join(f"{name:>16}" for name in columns)
    for name, f in rows.items():
        if name.startswith(("step", "paused", "untraced", "traced", "batch", "many")):
            own = f.get("client_us", 0)
            parts = f["p50_us"], f["kernel_us"], f["total_us"] - f["kernel_us"], own
            rest = f["p50_us"] - f["total_us"] - own
            yield f"{name:28}" + "".join(f"{us:16.0f}" for us in (*parts, rest))
    yield "The rest is the network, the server's gRPC, waking threads, and all of the C++ client."
    yield "For C++ the server's times are means, and all others are medians."


def ratios(rows: Mapping[str, Figures]) -> Iterator[str]:
    yield f"{'':48}{'measured':>10}{'floor':>8}{'target':>8}"
    for each in RATIOS:
        value = None
        if each.row in rows and each.other in rows:
            value = rows[each.row][each.figure] / rows[each.other][each.figure]
        yield _line(each.label, value, each.floor, each.target)
    by_ipc, by_tcp = (rows.get(f"us by tokens {way}", {}) for way in ("ipc", "tcp"))
    worst = max((us / by_tcp[tokens] for tokens, us in by_ipc.items()), default=None)
    yield _line("a step: ipc over tcp, at its worst size", worst, 1, 1)
    ipc, idle = rows.get("large python ipc"), rows.get("idle server")
    beyond = ipc["p50_us"] - ipc["kernel_us"] if ipc else None
    yield _line("a large request by ipc: us beyond its kernel", beyond, 400, 200)
    yield _line("an idle server: percent of a core", idle["percent"] if idle else None, 1, 1)


def _line(label: str, value: float | None, floor: float | None, target: float | None) -> str:
    if value is None:
        return f"{label:48}{'not run':>10}"
    if floor is None or target is None:
        return f"{label:48}{value:10.2f}"
    verdict = "target met" if value <= target else "floor met" if value <= floor else "MISSED"
    return f"{label:48}{value:10.2f}{floor:8g}{target:8g}  {verdict}"


def _number(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"
