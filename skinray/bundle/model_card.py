"""The model card, a bundle's `README.md`."""

import jinja2

from skinray.bundle.manifest import Manifest
from skinray.escaping import escape_markdown

_TEMPLATE = """\
# {{ manifest.kind }} model {{ manifest.id }}

{% if manifest.synthetic %}
**Trained on synthetic lesions. It says nothing about real skin.**

{% endif %}
This is research and decision-support software, not a certified medical device.

## Training

{% set settings = manifest.recipe.model %}
- Dataset: {{ manifest.dataset_source }}, id {{ manifest.dataset_id }}; seed {{ manifest.recipe.seed }}.
- Backbone: {{ settings.backbone | escape_markdown }}, with {{ settings.tuned_stages }} of its 4 stages fine-tuned.
- Input: the whole frame, resized to {{ settings.image_size }} × {{ settings.image_size }} pixels.
{% if manifest.concepts %}
- Concepts: {{ manifest.concepts | map("escape_markdown") | join(", ") }}.
{% endif %}
{% if manifest.prototypes %}
- `prototypes/` holds {{ manifest.prototypes | length }} training images. \
Distribute this model only where you may distribute those.
{% endif %}
{% for note in manifest.notes %}
- {{ note | escape_markdown }}
{% endfor %}

| Class | Meaning | Malignancy | Training images | Prior |
|---|---|---|--:|--:|
{% for name in manifest.classes %}
| {{ name | escape_markdown }} | {{ manifest.titles[loop.index0] | escape_markdown }} \
| {{ "malignant" if name in manifest.malignant else "benign" if name in manifest.benign else "unknown" }} \
| {{ manifest.training_counts[loop.index0] }} | {{ manifest.class_prior[loop.index0] | round(3) }} |
{% endfor %}

{% if manifest.unknown_malignancy %}
Set an unknown malignancy with `skinray edit --malignant CLASS` or `--benign CLASS`.

{% endif %}
Probabilities are under that prior. Prediction sets aim to contain the true class for \
{{ "%g" | format(100 * manifest.recipe.coverage) }}% of each class's images.

## Validation

These images also selected the epoch, so the values are optimistic. `skinray evaluate` measures the test split.

| Metric | Value |
|---|--:|
{% for name, value in manifest.metrics.items() if value is not none %}
| {{ name }} | {{ value | round(3) }} |
{% endfor %}
"""


def render_model_card(manifest: Manifest) -> str:
    """Return the Markdown model card of `manifest`."""
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True)
    environment.filters["escape_markdown"] = escape_markdown
    return environment.from_string(_TEMPLATE).render(manifest=manifest)
