"""Post-hoc calibration on validation images: temperature scaling with logit adjustment."""

import math
from collections.abc import Sequence

import numpy as np
import scipy
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from skinray.models import UNLABELLED, Model

# Standard deviations of the Gaussian priors on the two parameters. The priors determine the result if there are few
# images, or if all are classified correctly.
LOG_INVERSE_TEMPERATURE_STD = 0.5
LOGIT_ADJUSTMENT_STD = 0.5


@torch.no_grad()
def calibrate_model(model: Model, values: Tensor, labels: Tensor, prior: Sequence[float]) -> None:
    """Fit an inverse temperature and a logit adjustment, and fold both into the weights of `model`.

    `values` are the evidence values of validation images, which are weighted so that their `labels` have the
    proportions of `prior`. The adjustment scales each class's negative log frequency: a model overfits the few
    training images of a rare class, and so underestimates that class on new images.
    """
    values = values[labels != UNLABELLED]
    labels = labels[labels != UNLABELLED]
    weights = values.new_tensor(prior)[labels] / torch.bincount(labels)[labels]
    weights *= weights.sum() / weights.square().sum()  # the weights now sum to the effective sample size
    rarity = -values.new_tensor(model.label_space.class_counts).log()
    rarity -= rarity.mean()

    def compute_negative_log_posterior(parameters: NDArray[np.floating]) -> float:
        log_inverse_temperature, logit_adjustment = map(float, parameters)
        logits = model.compute_logits(values, math.exp(log_inverse_temperature)) + logit_adjustment * rarity
        loss = weights.double() @ F.cross_entropy(logits.double(), labels, reduction="none")
        temperature_penalty = (log_inverse_temperature / LOG_INVERSE_TEMPERATURE_STD) ** 2
        adjustment_penalty = (logit_adjustment / LOGIT_ADJUSTMENT_STD) ** 2
        return loss.item() + (temperature_penalty + adjustment_penalty) / 2

    options = {"initial_simplex": [[0, 0], [0.3, 0], [0, 0.2]], "xatol": 1e-3, "fatol": 1e-3}
    solution = scipy.optimize.minimize(compute_negative_log_posterior, [0, 0], method="Nelder-Mead", options=options)
    log_inverse_temperature, logit_adjustment = solution.x.round(2).tolist()
    model.scale_logits(math.exp(log_inverse_temperature))
    model.add_class_bias(logit_adjustment * rarity)
