"""What each library does alike in most of its optimizers."""

from typing import Any

TORCH: dict[str, Any] = {"clip_eps": 1e-6}  # torch.nn.utils.clip_grad_norm_
KERAS: dict[str, Any] = {"lr": 1e-3, "decay": "decoupled"}

#: Options: the argument that asks for decoupled weight decay.
TORCH_DECOUPLED = {("decay", "decoupled"): {"decoupled_weight_decay": True}}
TIMM_DECOUPLED = {("decay", "decoupled"): {"decoupled_decay": True}}

#: Where Adam's two moments are kept.
KERAS_MOMENTS = {"exp_avg": "_momentums", "exp_avg_sq": "_velocities"}
OPTAX_MOMENTS: dict[str, Any] = {
    "states": "ScaleByAdamState",
    "slots": {"exp_avg": "mu", "exp_avg_sq": "nu"},
}
