"""A file's table of rotary divisors as a config's parameters, so that a saved model rotates the same."""

import copy
from typing import Any

import torch

_LLAMA_3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA_3 |= {"original_max_position_embeddings": 8192}
_STILL = 1e-20  # A divisor that stops a frequency leaves less of it than this.


def note_rotation(config: Any, rotary: Any, trained_length: int) -> None:
    """The module has its own note of the kind that it was built as, so it runs on as it is."""
    rope = config.rope_parameters
    if "full_attention" in rope:
        rope = rope["full_attention"]
        if rope["rope_type"] == "proportional":
            rope["partial_rotary_factor"] = (rotary.full_attention_inv_freq > _STILL).float().mean().item()
        return
    table = rotary.inv_freq
    divisors = rope["rope_theta"] ** -(torch.arange(len(table), device="cpu") / len(table)) / table
    if rotary.attention_scaling == 1 and torch.allclose(divisors, torch.ones_like(table)):
        return
    plain = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    trial = copy.copy(config)
    trial.rope_parameters = plain | _LLAMA_3 | {"factor": round(divisors[-1].item(), 3)}
    if config.model_type == "llama" and torch.allclose(type(rotary)(trial).inv_freq.cpu(), table, atol=0):
        config.rope_parameters = trial.rope_parameters
        return
    config.rope_parameters = plain | dict.fromkeys(["short_factor", "long_factor"], divisors.tolist())
    config.rope_parameters |= {"rope_type": "longrope", "attention_factor": rotary.attention_scaling}
    config.rope_parameters |= {
        "factor": 1.0,
        "original_max_position_embeddings": trained_length,
    }
