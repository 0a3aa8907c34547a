"""CausalProto's textual explanations."""

from skinray.models.formatting import capitalize_first, join_with_and

TOP_PROTOTYPE_COUNT = 3


def format_explanation(
    titles: list[str],
    prototype_ids: list[str],
    prototype_classes: list[int],
    class_index: int,
    contributions: list[float],
) -> str:
    """Return the explanation of the predicted `class_index`, which cites the prototypes with the top `contributions`.

    It also says if another class's prototypes contribute more, or if one of them is among the nearest.
    """
    ranking = sorted(range(len(contributions)), key=contributions.__getitem__, reverse=True)
    class_totals = [0.0] * len(titles)
    for prototype_class, contribution in zip(prototype_classes, contributions, strict=True):
        class_totals[prototype_class] += contribution

    def format_prototype(index: int) -> str:
        return f"{prototype_ids[index]} ({contributions[index]:.0%})"

    supporting = [format_prototype(index) for index in ranking if prototype_classes[index] == class_index][:2]
    text = (
        f"{capitalize_first(titles[class_index])}, because {class_totals[class_index]:.0%} of its likeness"
        f" goes to training images of that class, most to {join_with_and(supporting)}."
    )
    max_total = max(class_totals)
    if max_total > class_totals[class_index]:
        top_title = titles[class_totals.index(max_total)]
        text += f" More goes to {top_title} ({max_total:.0%}), but the model's prior and class offsets outweigh that."
    for index in ranking[:TOP_PROTOTYPE_COUNT]:
        if prototype_classes[index] != class_index:
            return f"{text} It also resembles {format_prototype(index)}, labelled {titles[prototype_classes[index]]}."
    return text
