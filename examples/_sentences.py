"""The search that the MiniLM examples run."""

from collections.abc import Mapping

import torch

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "How do I make my program run faster?",
    "The bakery opens at seven.",
    "A graphics card can speed up heavy computation.",
    "She ran the marathon in four hours.",
    "Profile the code first, then optimise its slowest loop.",
]


@torch.no_grad()
def embed(model: torch.nn.Module, batch: Mapping[str, torch.Tensor]) -> torch.Tensor:
    tokens = model(**batch).last_hidden_state * batch["attention_mask"].unsqueeze(-1)
    return torch.nn.functional.normalize(tokens.sum(1))


def print_ranking(ours: torch.Tensor, stock: torch.Tensor) -> None:
    """Ranks the other sentences by their likeness to the first."""
    scores, order = (ours[1:] @ ours[0]).sort(descending=True)
    print(SENTENCES[0])
    for score, index in zip(scores.tolist(), order.tolist(), strict=True):
        print(f"  {score:5.2f}  {SENTENCES[1 + index]}")
    print(f"same ranking as the stock model: {order.equal((stock[1:] @ stock[0]).argsort(descending=True))}")
