"""A model's charts as matplotlib figures."""

from matplotlib.figure import Figure

from recmodels.models.base import Chart


def draw(title: str, chart: Chart) -> Figure:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes, values = figure.subplots(), chart.values.detach().cpu().numpy()
    match chart.kind:
        case "bars":
            axes.bar(range(len(values)), values)
            if chart.labels:
                axes.set_xticks(range(len(values)), chart.labels, rotation=60, ha="right", parse_math=False)
        case "lines":
            axes.plot(values.T, marker=".")
        case "points":
            axes.plot(*values.T, ".", color="tab:gray")
            if chart.marked is not None:
                axes.plot(*values[chart.marked.cpu().numpy()].T, "o", color="tab:red")
        case "image":
            figure.colorbar(axes.imshow(values, aspect="auto", interpolation="nearest"))
    axes.set(title=title, xlabel=chart.x_label, ylabel=chart.y_label)
    return figure
