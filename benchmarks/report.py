"""Writes the tables of docs/performance.md and the plot from results.json."""

import re
from itertools import groupby
from pathlib import Path
from statistics import geometric_mean

import matplotlib.pyplot as plt

from benchmarks import results
from vk_sdpa.cases import Case

DOCS = Path(__file__).parents[1] / "docs"
FAMILIES = {  # the name, and the ratio to ggml that we aim at
    "decode": ("Decode", 1.5),
    "int8": ("int8 decode", 2.5),
    "few-queries": ("A few queries", 5),
    "prefill": ("Prefill", 2),
    "odd-heads": ("Odd and wide heads", 1.5),
    "small-heads": ("Small heads", 8),
    "no-matrix": ("No matrix units", 1.3),
}
INK, BAR = "#333333", "#2a6fb0"


def table(header, rows):
    def cell(value):
        if isinstance(value, float):
            return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"
        return "" if value is None else str(value)

    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(cell, line)) + " |" for line in lines)


def ratio(slow, fast):
    return f"{slow / fast:.2f}x" if slow and fast else None


def gains(rows):
    """Each family's geometric mean, and its worst shape's ratio."""
    by_family = groupby(rows, lambda row: row["family"])
    ratios = {family: [r["ggml"] / r["ours"] for r in group] for family, group in by_family}
    return {family: (geometric_mean(each), min(each)) for family, each in ratios.items()}


def shape(row):
    return f"`{row['shape']}`"


def route(row):
    return row["config"].split(",")[0]


def summary(rows):
    lines = [
        [FAMILIES[family][0], f"{FAMILIES[family][1]}x", f"{mean:.2f}x", f"{worst:.2f}x"]
        for family, (mean, worst) in gains(rows).items()
    ]
    return table(["Family", "Our aim", "Measured", "Worst shape"], lines)


def peers(rows):
    columns = "ours", "ggml", "unfused", "fa2", "cudnn", "cpu"
    header = ["Family", "Shape", "Route", "vk_sdpa", "ggml", "Unfused", "FA2", "cuDNN", "CPU"]
    return table(header, [[r["family"], shape(r), route(r), *map(r.get, columns)] for r in rows])


def fresh(rows):
    groups = {}
    for row in (row for row in rows if "ggml" in row):  # it cannot run every head size
        dtype = Case.parse(row["shape"]).dtype.name
        groups.setdefault((row["family"], dtype), []).append(
            (row["ggml"] / row["ours"], shape(row))
        )
    lines = []
    for (family, dtype), each in sorted(groups.items()):
        mean, worst = geometric_mean(gain for gain, _ in each), "{:.2f}x, at {}".format(*min(each))
        lines.append([FAMILIES[family][0], dtype, len(each), f"{mean:.2f}x", worst])
    return table(["Family", "Type", "Shapes", "Geometric mean", "Worst"], lines)


def options(rows):
    def beside_plain(row, regime):
        return row[regime], ratio(row[regime], rows[0][regime])

    lines = [[r["variant"], *beside_plain(r, "prefill"), *beside_plain(r, "decode")] for r in rows]
    return table(["Variant", "Prefill", "Over plain", "Decode", "Over plain"], lines)


def cold(rows):
    return table(["Shape", "Warm", "Cold"], [[shape(r), r["warm"], r["cold"]] for r in rows])


def interfaces(rows):
    shapes = list(rows[0])[1:]
    lines = [[row["interface"], *map(row.get, shapes)] for row in rows]
    return table(["Interface", *(f"`{each}`" for each in shapes)], lines)


def start(rows):
    header = ["`import vk_sdpa`, after numpy", "The driver's own start", "Then, to a first result"]
    times = [f"{rows[0][f'{name}_ms']:.0f} ms" for name in ("import", "driver", "first_result")]
    return table(header, [times])


def generation(rows):
    lines = []
    for row in rows:
        first = row["sdpa_first_ms"], row["vulkan_first_ms"]
        rates = row["sdpa_per_second"], row["vulkan_per_second"]
        sooner, *faster = (ratio(row[x], 1) for x in ("first_gain", "decode_gain", "decode_bound"))
        lines.append([row["dtype"], f"{row['context']:,}", *first, sooner, *rates, *faster])
    first = ["First token, ms: `sdpa`", "`vulkan`", "Gain"]
    later = ["Tokens a second: `sdpa`", "`vulkan`", "Gain", "Bound"]
    return table(["Type", "Context", *first, *later], lines)


def new_lengths(rows):
    lines = [
        [r["dtype"], r["sdpa_first_ms"], r["vulkan_first_ms"], ratio(r["first_gain"], 1)]
        for r in rows
    ]
    return table(["Type", "First token, ms: `sdpa`", "`vulkan`", "Gain"], lines)


def small(rows):
    lines = [[shape(r), r["small"], r["tiled"], ratio(r["tiled"], r["small"])] for r in rows]
    return table(["Shape", "small", "tiled", "Gain"], lines)


def split(rows):
    lines = [[shape(r), *map(r.get, ("chosen", "split", "matrix", "tiled"))] for r in rows]
    return table(["Shape", "Chosen", "split", "matrix", "tiled"], lines)


def selection(rows):
    behind = {shape(row): row["chosen_us"] / row["best_us"] for row in rows}
    mean, worst = geometric_mean(behind.values()), max(behind, key=behind.get)
    line = [len(rows), f"{mean:.2f}x", f"{behind[worst]:.2f}x, at {worst}"]
    return table(["Shapes", "Chosen over best, geometric mean", "Worst"], [line])


# Each fills the marker of its name, from the section of its name.
TABLES = (
    *(peers, fresh, options, cold, interfaces, start),
    *(generation, new_lengths, small, split, selection),
)


def plot(rows, device):
    means = {FAMILIES[family][0]: mean for family, (mean, _) in gains(rows).items()}
    figure, axes = plt.subplots(figsize=(7, 3), layout="constrained")
    bars = axes.barh(list(means), list(means.values()), 0.65, color=BAR)
    axes.bar_label(bars, fmt="%.1fx", padding=4, color=INK, fontsize=9)
    axes.axvline(1, color=INK, linewidth=1, linestyle="--")
    axes.invert_yaxis()
    axes.set_xticks([1], ["ggml"])
    axes.tick_params(length=0, colors=INK)
    axes.spines[:].set_visible(False)
    axes.margins(x=0.08)
    title = f"Speed over ggml's Vulkan attention, on an {' '.join(device.split()[:2])}"
    axes.set_title(title, loc="left", color=INK, fontsize=11)
    figure.savefig(DOCS / "speed.png", dpi=130)


def main():
    """The page is of the device that last ran beside the peers."""
    sections, page = results.load(), DOCS / "performance.md"
    device = list(sections["peers"])[-1]
    rows = {name: by_device[device] for name, by_device in sections.items()}
    tables = {make.__name__: make(rows[make.__name__]) for make in TABLES}
    text = page.read_text()
    for name, content in (tables | {"summary": summary(rows["peers"])}).items():
        marked = f"(<!-- {name} -->\n).*?(<!-- end -->)"
        text = re.sub(marked, rf"\g<1>{content}\n\2", text, flags=re.DOTALL)
    page.write_text(text)
    plot(rows["peers"], device)


if __name__ == "__main__":
    main()
