"""The report of an evaluation: the means, then each model's worst images in each dataset."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from unhaze.evaluation.results import Results
from unhaze.evaluation.scores import BRIGHTNESS, format_score
from unhaze.reports.html import Html, build_element, build_image, build_slider, build_table, render_page

ImageLoader = Callable[[str, str], Mapping[str, np.ndarray]]
"""From the names of a dataset and an image to each method's pixels, with the hazy input first."""


def render_report(
    results: Results, models: Sequence[str], load_images: ImageLoader, max_images: int
) -> bytes:
    """Each dataset shows the `max_images` worst images of each method in `models`."""
    header, *means = results.format_table()
    body = [
        build_table(header, means, class_="means"),
        build_element("p", _build_legend(results, header[3:]), class_="note"),
    ]
    if results.failures:
        failures = [(failure.dataset, failure.image, failure.reason) for failure in results.failures]
        body += [
            build_element("h2", "Left out of every mean"),
            build_table(["dataset", "image", "reason"], failures),
        ]
    for dataset in dict.fromkeys(mean.dataset for mean in results.means) if max_images else ():
        body += _build_dataset_section(results, dataset, models, load_images, max_images)
    body += [
        build_element("h2", "Setup"),
        build_table(["setting", "value"], results.setup.items(), class_="settings"),
    ]
    return render_page("unhaze evaluation", *body)


def _build_legend(results: Results, score_names: list[str]) -> str:
    lower = [name for name in score_names if name in results.lower_is_better]
    higher = [name for name in score_names if name not in (*lower, BRIGHTNESS)]
    groups = {"Higher is better": higher, "Lower is better": lower}
    directions = "".join(f"{label}: {', '.join(names)}. " for label, names in groups.items() if names)
    return f"{directions}Brightness is the result's mean level as a share of the hazy input's."


def _build_dataset_section(
    results: Results, dataset: str, models: Sequence[str], load_images: ImageLoader, max_images: int
) -> Iterator[Html]:
    metric = results.get_ranking_metric(dataset)
    rankings = {model: results.rank_images(dataset, model) for model in models}
    image_count = len(rankings[models[0]])
    # Every model's worst image first, then every model's second worst, and so on.
    ranks: dict[str, dict[str, int]] = {}
    for index in range(min(max_images, image_count)):
        for model, ranking in rankings.items():
            ranks.setdefault(ranking[index], {})[model] = index + 1

    order = (
        f"worst first by {metric}"
        if metric
        else "by name: without references or --metric, nothing ranks them"
    )
    yield build_element("h2", dataset)
    yield build_element("p", f"{len(ranks)} of {image_count} images, {order}.")
    scores = {(row.image, row.method): row.scores for row in results.rows if row.dataset == dataset}
    for image, model_ranks in ranks.items():
        yield build_element("h3", image)
        if metric:
            rank_text = ", ".join(f"{rank} for {model}" for model, rank in model_ranks.items())
            yield build_element("p", f"Rank from the worst: {rank_text}", class_="note")
        buttons = [
            _build_method_button(
                method, pixels, scores.get((image, method), {}), method == next(iter(model_ranks))
            )
            for method, pixels in load_images(dataset, image).items()
        ]
        # The script copies the slider's images from the buttons, so that each is embedded once.
        slider = build_slider(build_element("img", alt="before"), build_element("img", alt="after"))
        yield build_element("div", slider, build_element("div", *buttons, class_="methods"), class_="case")


def _build_method_button(
    method: str, pixels: np.ndarray, scores: dict[str, float], is_selected: bool
) -> Html:
    caption = f"{method}\n{', '.join(f'{name} {format_score(scores, name)}' for name in scores)}".strip()
    children = build_image(pixels, method), build_element("span", caption)
    return build_element("button", *children, type="button", aria_pressed=str(is_selected).lower())
