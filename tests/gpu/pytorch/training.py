"""A small model and its data, and the comparison with training it in a single process."""

from collections.abc import Callable

import rank
import torch
from torch import nn

STEPS, LAYERS, WIDTH = 5, 4, 1024

# The order of a sum moves a weight by far less than this, and a wrong gradient by far more.
TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-6}


def new_model(seed: int, dtype: torch.dtype) -> nn.Sequential:
    torch.manual_seed(seed)
    layers = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(LAYERS)]
    return nn.Sequential(*layers).to(rank.DEVICE, dtype)


def new_batches(samples: int, dtype: torch.dtype) -> torch.Tensor:
    """Inputs and targets for each step. The targets are off centre, to give large gradients."""
    torch.manual_seed(1234)
    batches = torch.randn(STEPS, 2, samples, WIDTH)
    batches[:, 1] += 1
    return batches.to(rank.DEVICE, dtype)


def weights(model: nn.Module) -> torch.Tensor:
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def train(
    model: nn.Module,
    batches: torch.Tensor,
    find_gradients: Callable[[torch.Tensor, torch.Tensor], object] | None = None,
) -> None:
    """Takes one step for each batch."""
    optimizer = torch.optim.SGD(model.parameters(), lr=10.0)
    for inputs, targets in batches:
        optimizer.zero_grad()
        if find_gradients:
            find_gradients(inputs, targets)
        else:
            nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()


def compare(found: torch.Tensor, batches: torch.Tensor, layers: slice = slice(None)) -> int:
    """Leaves the job. `found` should be the weights that seed 0 and these batches give."""
    model = new_model(0, found.dtype)
    first = weights(model[layers])
    train(model, batches)
    expected = weights(model[layers])
    moved, error = ((expected - other).abs().max().item() for other in (first, found))
    tolerance = TOLERANCES[found.dtype]
    detail = f"weights moved by {moved:.1e} in {STEPS} steps, and are off by {error:.1e}"
    return rank.leave(error < tolerance and moved > 1000 * tolerance, detail)
