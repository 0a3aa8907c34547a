"""MICA's textual explanations."""

from skinray.models.formatting import capitalize_first, join_with_and

PRESENCE_THRESHOLD = 0.5
# A concept is cited if it reaches both.
MIN_CONTRIBUTION_FRACTION = 0.1
MIN_PROBABILITY = 0.2


def format_bottleneck_explanation(
    title: str, concepts: list[str], weights: list[float], values: list[float], contributions: list[float]
) -> str:
    """Return the explanation of the class `title`, given its concept `weights` and the concept probabilities `values`.

    A percentage is a concept's fraction of the sum of the absolute `contributions`. A concept below the presence
    threshold is called possible. If no concept supports the class, the text cites the absent concepts with the most
    negative weights.
    """
    total = sum(map(abs, contributions)) or 1.0
    cited_indices = [
        index
        for index in sorted(range(len(concepts)), key=lambda index: -abs(contributions[index]))
        if abs(contributions[index]) >= MIN_CONTRIBUTION_FRACTION * total and values[index] >= MIN_PROBABILITY
    ]

    def format_concept(index: int) -> str:
        return concepts[index] if values[index] >= PRESENCE_THRESHOLD else f"possible {concepts[index]}"

    supporting = [
        f"{format_concept(index)} ({contributions[index] / total:.0%})"
        for index in cited_indices
        if contributions[index] > 0
    ]
    opposing = [format_concept(index) for index in cited_indices if contributions[index] < 0]
    absent = [
        concepts[index]
        for index in sorted(range(len(concepts)), key=weights.__getitem__)
        if weights[index] < 0 and values[index] < MIN_PROBABILITY
    ]
    if supporting:
        reason = f"because of {join_with_and(supporting[:3])}"
    elif absent:
        reason = f"because there is little sign of {' or '.join(absent[:2])}"
    else:
        reason = "with no one concept standing out for it"
    suffix = f", despite {join_with_and(opposing[:2])}." if opposing else "."
    return f"{capitalize_first(title)}, {reason}{suffix}"


def format_direct_explanation(title: str, concepts: list[str], values: list[float]) -> str:
    """Return the explanation of the class `title` for a model with no bottleneck. `values` begins with `concepts`."""
    present = [concept for concept, value in zip(concepts, values, strict=False) if value >= PRESENCE_THRESHOLD]
    suffix = f" Also seen, but not used for the diagnosis: {join_with_and(present)}." if present else ""
    return f"{capitalize_first(title)}, from the image as a whole.{suffix}"
