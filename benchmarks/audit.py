"""What `lion_torch.audit` costs on GPT-2 small: `python -m benchmarks.audit`.

The gradients are made once, so a step is the optimizer's alone. A training step is longer, and the
audit's share of it smaller.
"""

import argparse
import pickle
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import lion_core
import lion_torch

from .measure import resident_growth

_STEPS = 5
_OPTIMIZERS: dict[str, Callable[[Any], torch.optim.Optimizer]] = {
    "adamw": lambda model: torch.optim.AdamW(_groups(model), 6e-4, fused=True),
    "muon": lambda model: lion_torch.from_rule(lion_core.Partition.muon(), model),
}


def _groups(model: Any) -> list[dict[str, Any]]:
    return [
        {"params": [p for p in model.parameters() if p.ndim == rank], "weight_decay": decay}
        for rank, decay in ((2, 0.1), (1, 0.0))
    ]


def _measured(work: Callable[[], object]) -> tuple[float, int]:
    """The CPU time of the work, and how far resident memory rose."""
    seconds = []

    def timed() -> None:
        start = time.process_time()
        work()
        seconds.append(time.process_time() - start)

    growth = resident_growth(timed) or 0
    return seconds[0], growth


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimizer", choices=_OPTIMIZERS, default="adamw")
    parser.add_argument("--layers", type=int, default=12)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(n_layer=arguments.layers))
    tokens = torch.randint(model.config.vocab_size, (1, 128))
    passes, _ = _measured(lambda: model(tokens, labels=tokens).loss.backward())
    optimizer, start = _OPTIMIZERS[arguments.optimizer](model), lion_torch.audit
    optimizer.step()

    plain = [_measured(optimizer.step) for _ in range(2)]
    audit = start(optimizer, model, steps=_STEPS)
    audited = [_measured(optimizer.step) for _ in range(_STEPS)]
    after = [_measured(optimizer.step) for _ in range(2)]
    kept = len(pickle.dumps([(x.taken, x.gaps) for x in audit._tensors.values()]))
    verdict = _measured(lambda: print(audit))

    unit = median(seconds for seconds, _ in plain)
    added = max(rise for _, rise in [*audited, verdict]) - max(rise for _, rise in plain)
    print(f"\nplain step: {unit:.2f} s of CPU time, after {passes:.1f} s for 128 tokens")
    for label, steps in (("audited steps", audited), ("later steps", after)):
        print(f"{label}: {', '.join(f'{seconds / unit:.2f}x' for seconds, _ in steps)}")
    print(f"the verdict, once: {verdict[0]:.1f} s")
    print(f"memory: {kept / 1e6:.0f} MB of samples, and {added / 1e6:.0f} MB more at the peak")


if __name__ == "__main__":
    main()
