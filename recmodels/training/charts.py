"""Draws a model's charts as matplotlib figures, for TensorBoard."""

from matplotlib.figure import Figure

from recmodels.models.base import Chart


def draw_chart(title: str, chart: Chart) -> Figure:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    values = chart.values.detach().cpu().numpy()
    match chart.kind:
        case "bars":
            axes.bar(range(len(values)), values)
            if chart.labels:
                axes.set_xticks(range(len(values)), chart.labels, rotation=60, ha="right", parse_math=False)
        case "lines":
            axes.plot(values.T, marker=".")
        case "points":
            axes.plot(*values.T, ".", color="tab:gray")
            if chart.marked is not None:  # These are the indices of the points to highlight.
                marked_points = values[chart.marked.cpu().numpy()]
                axes.plot(*marked_points.T, "o", color="tab:red")
        case "image":
            image = axes.imshow(values, aspect="auto", interpolation="nearest")
            figure.colorbar(image)
    axes.set(title=title, xlabel=chart.x_label, ylabel=chart.y_label)
    return figure
