"""Bayesian optimisation: maximise the log expected improvement by its gradient in the input."""

import torch

from bardist.tabpfn import TabPFNRegressor
from small_model import parse_model_path


def evaluate_objective(x: torch.Tensor) -> torch.Tensor:
    return (x - torch.tensor([0.4, -0.3])).cos().prod(-1)


torch.manual_seed(0)
X = 4 * torch.rand(100, 2) - 2
y = evaluate_objective(X) + 0.1 * torch.randn(100)
model = TabPFNRegressor(
    model_path=parse_model_path(__doc__), differentiable_input=True, n_estimators=2
)
model.fit_with_differentiable_input(X, y)


def compute_log_improvement(x: torch.Tensor) -> torch.Tensor:
    return model.predict_distribution(x).log_expected_improvement(y.max())


# Here the plain expected improvement is too flat for gradient ascent.
candidates = torch.tensor([[-0.6, 0.6], [1.3, 0.6], [-0.6, -1.2], [1.3, -1.2]], requires_grad=True)
print(
    f"Best log expected improvement at the start: {compute_log_improvement(candidates).max():.1f}"
)
optimiser = torch.optim.Adam([candidates], lr=0.05, maximize=True)
for _ in range(30):
    optimiser.zero_grad()
    compute_log_improvement(candidates).sum().backward()
    optimiser.step()
    candidates.data.clamp_(-2, 2)

improvement, best = compute_log_improvement(candidates).max(0)
print(f"Best log expected improvement at the end: {improvement:.1f}")
print("Evaluate next:", candidates[best].detach().numpy().round(2))
