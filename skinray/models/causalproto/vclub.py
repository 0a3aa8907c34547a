"""vCLUB (Cheng et al. 2020): an upper bound on the mutual information between two latents."""

import torch
from torch import Tensor, nn

MAX_LOG_VARIANCE = 2.0


def compute_upper_bound(latents: Tensor, mean: Tensor, log_variance: Tensor) -> Tensor:
    """Return Eq. 3 for a Gaussian q, in nats per dimension. The inner sum over the batch has a closed form."""
    positive_errors = (latents - mean).square()
    negative_errors = latents.var(0, correction=0) + (latents.mean(0) - mean).square()
    return ((negative_errors - positive_errors) / (2 * log_variance.exp())).mean()


class Critic(nn.Module):
    """q(z_c | z_s), for latents whose dimensions have about unit variance. Only `fit` updates its parameters."""

    def __init__(self, latent_size: int, hidden_size: int = 128) -> None:
        super().__init__()
        self.network = nn.Sequential(
            nn.Linear(latent_size, hidden_size), nn.ReLU(), nn.Linear(hidden_size, 2 * latent_size)
        )
        self.optimizer = torch.optim.Adam(self.parameters(), lr=2e-3, fused=True)
        self.requires_grad_(False)

    def forward(self, spurious: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the log variance of q. Without a bound, the variance collapses."""
        mean, raw_log_variance = self.network(spurious).chunk(2, dim=1)
        return mean, MAX_LOG_VARIANCE * torch.tanh(raw_log_variance / MAX_LOG_VARIANCE)

    def fit(self, causal: Tensor, spurious: Tensor, step_count: int) -> None:
        """Take `step_count` optimizer steps on the likelihood of `causal` given `spurious`."""
        self.requires_grad_(True)
        for _ in range(step_count):
            mean, log_variance = self(spurious.detach())
            ((causal.detach() - mean).square() / log_variance.exp() + log_variance).mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        self.requires_grad_(False)

    def estimate_mutual_information(self, causal: Tensor, spurious: Tensor) -> Tensor:
        """Return the bound, clamped at 0: a negative value only shows that q lags, and must not reward the encoders."""
        return compute_upper_bound(causal, *self(spurious)).clamp_min(0)
