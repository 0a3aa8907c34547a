"""Run the deletion test for MICA's two kinds of heatmap, on validation images.

    python -m benchmarks.heatmaps MODEL --data DATASET

For each image's most probable concept, the most salient regions are occluded with the image's mean colour. The better
the heatmap, the more the concept's probability falls.
"""

from collections.abc import Sequence

import numpy as np
import torch

from benchmarks.commands import create_parser
from skinray.datasets import Dataset
from skinray.evaluation import occlude_top_regions, upsample_heatmaps
from skinray.inference import Scorer, decode_images
from skinray.models.mica.model import Mica
from skinray.results import Evidence

OCCLUDED_FRACTIONS = (0.1, 0.3)


def predict_evidence(scorer: Scorer, pixels: torch.Tensor) -> list[list[Evidence]]:
    """Return the evidence of each image in `pixels`, with every heatmap."""
    return [result.evidence or [] for result in scorer.predict(pixels.numpy(), all_heatmaps=True)]


def select_items(evidence: list[list[Evidence]], indices: Sequence[int]) -> list[Evidence]:
    """Return one item of each image's `evidence`, at that image's entry of `indices`."""
    return [items[index] for items, index in zip(evidence, indices, strict=True)]


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("--data", required=True)
    options = parser.parse_args()
    scorer = Scorer.open(options.model)
    model = scorer.model
    if not isinstance(model, Mica):
        parser.error(f"{options.model} is a {model.kind} model, not a MICA model")
    encoded_images = Dataset.open(options.data).read_table("val", ["image"])["image"].to_pylist()
    pixels = decode_images(encoded_images, scorer.manifest.image_size)

    evidence = predict_evidence(scorer, pixels)
    concept_count = len(scorer.manifest.concepts)
    concept_indices = [int(np.argmax([item.value for item in items[:concept_count]])) for items in evidence]
    initial_probability = np.mean([item.value for item in select_items(evidence, concept_indices)])
    print(f"{len(pixels)} images; the concept's mean probability is {initial_probability:.3f}")

    heatmaps_by_kind = {}
    for kind in ("activation", "attention"):
        model.settings = model.settings.model_copy(update={"heatmap": kind})
        items = select_items(predict_evidence(scorer, pixels), concept_indices)
        heatmaps_by_kind[kind] = torch.tensor([item.heatmap for item in items])
    heatmaps_by_kind["random"] = torch.rand(len(pixels), 4, 4, generator=torch.Generator().manual_seed(0))

    for kind, heatmaps in heatmaps_by_kind.items():
        saliency = upsample_heatmaps(heatmaps, pixels.shape[1])
        for fraction in OCCLUDED_FRACTIONS:
            evidence = predict_evidence(scorer, occlude_top_regions(pixels, saliency, fraction))
            probability = np.mean([item.value for item in select_items(evidence, concept_indices)])
            print(f"{kind:10} {fraction:.0%} occluded: {probability:.3f}")


if __name__ == "__main__":
    main()
