"""The plot of the runaway incident."""

from matplotlib import rc_context
from matplotlib.figure import Figure

from tests.bench.incidents.score import share_on_time

SLICE = 0.25
STYLES = {
    "limits": ("Postgres with statement_timeout and lock_timeout", "#666666", "^"),
    "pgbouncer": ("The same behind PgBouncer with a pool of 5", "#d55e00", "s"),
    "protect": ("pgdeadline --protect --timeout 1s", "#0072b2", "o"),
}


def draw(path, results):
    """`results` has one run of each contender."""
    figure = Figure(figsize=(7.5, 4.4), layout="constrained")
    axes = figure.subplots()
    for name, (label, color, marker) in STYLES.items():
        shares = [share_on_time(counts) for counts in results[name].slices(SLICE)]
        times = [(number + 0.5) * SLICE for number in range(len(shares))]
        label += f": {results[name].score:.1%} during the incident"
        axes.plot(times, shares, label=label, color=color, marker=marker, ms=4, clip_on=False)
    calm, incident, _ = phases = results["protect"].phases
    axes.axvspan(calm, calm + incident, color="#f4f4f4", zorder=0)
    axes.text(calm + incident / 2, 1.06, "One query runs away", ha="center", va="center")
    axes.set_title("The app's other requests, answered within 250 ms", loc="left", weight="bold")
    axes.set(xlabel="Seconds", ylabel="Share on time", xlim=(0, sum(phases)), ylim=(0, 1.12))
    axes.yaxis.set_major_formatter("{x:.0%}")
    axes.grid(axis="y", color="#e5e5e5")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", frameon=False, reverse=True)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "incident"}):
        figure.savefig(path, metadata={"Date": None})
