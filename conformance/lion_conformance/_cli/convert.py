"""Turn a trainer's own checkpoint into a snapshot, without the model's code.

The options supply what a checkpoint does not hold. If one is needed, the command names it.

It reads one tensor at a time, and runs no code from a file. It takes these checkpoints:

- A Trainer's folder, of a whole model (this needs transformers and torch) or a PEFT adapter, also
  under FSDP or DeepSpeed.
- DeepSpeed's folder, from ZeRO 1 to 3. The snapshot has the float32 weights.
- A Lightning .ckpt, a `torch.save` of state dicts, or a folder of `torch.distributed.checkpoint`.
  These do not hold the clipping. Several optimizers become one `Partition`.
- One step's folder of orbax (this needs tensorstore). `--rule` must explain all of the optimizer's
  state. Among several trees, choose with `--weights actor/params` and `--optimizer
  actor/opt_state`.
- A .keras or .weights.h5 file (this needs Keras). These do not hold a stock optimizer's decay
  exclusions, and the lr is the last one. Without a config, give a call such as `--optimizer
  "keras.optimizers.Adam()"`, with `d_optimizer=` in front to choose among several.

Beside the optimizers that snapshots know, it reads transformers' Adafactor, timm's SGDW,
DeepSpeed's Adam and torchao's 8-bit and 4-bit Adam. Loss scales and averaged weights are kept.

A torch optimizer numbers its tensors, unless it was given their names. If equal shapes leave the
order open, give `--order model`, or `--names` with one list, or a list for each group. Where a
GradScaler skipped updates, the snapshot's count is the scheduler's, and each tensor keeps its own.
"""

import argparse
import sys
import warnings
from pathlib import Path
from typing import Any

from lion_core._files.replacing import check_output
from lion_porting.convert import convert, is_converted

from .._common.files import read_json
from .common import AGREES, print_error, print_json, print_table
from .rule_text import parse_rule, parse_setting, rule_file


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    about = "of a Trainer, Lightning, DeepSpeed, torch (also distributed), orbax or Keras"
    add("checkpoint", type=Path, metavar="CHECKPOINT", help=about)
    add("out", type=Path, metavar="OUT", help="the snapshot to write, such as run.safetensors")
    add("--names", type=Path, metavar="FILE", help="JSON: the trained parameters' names, in order")
    add("--order", choices=["model"], help="each torch group keeps model.parameters()'s order")
    add("--weights", metavar="KEY", help="the weights' key, or for torch the file that has them")
    about = "such as torch.optim.AdamW; for orbax its state's key; for Keras its call"
    add("--optimizer", metavar="CLASS", help=about)
    add("--rule", help="for orbax, such as \"AdamW(lr=3e-4, like='optax')\", or a .json file")
    add("--updates", type=int, metavar="N", help="so far, if a torch optimizer keeps no count")
    add("--lr", type=float, help="the base lr of --schedule")
    add("--schedule", help="such as \"Schedule('cosine', 1000, warmup_steps=100)\"")
    add("--clip", help='the loop\'s clipping, such as "Clip(global_norm=1.0)", or None')
    add("--no-decay", help='such as "NoDecay(max_rank=1)", "[\'bias\']" or None')
    add("--force", action="store_true", help="let OUT replace a file that convert did not write")
    add("--json", action="store_true", help="print the summary as JSON")


def run(args: argparse.Namespace) -> int:
    modules = [getattr(sys.modules.get(name), "__file__", None) for name in args.modules or ()]
    inputs = [args.checkpoint, args.weights, args.names, rule_file(args.rule), *modules]
    check_output(args.out, inputs, is_converted, args.force)
    plain = ("order", "weights", "optimizer", "updates", "lr")
    given: dict[str, Any] = {name: getattr(args, name) for name in plain}
    given["names"] = args.names and read_json(args.names, "list of names")
    given["rule"] = args.rule and parse_rule(args.rule)
    for name in ("schedule", "clip", "no_decay"):
        if (text := getattr(args, name)) is not None:
            given[name] = parse_setting(name, text)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        snap = convert(args.checkpoint, args.out, force=args.force, **given)
    notes = list(dict.fromkeys(str(x.message) for x in caught if x.category is UserWarning))
    with warnings.catch_warnings(action="ignore"):  # A note says so if the schedule is missing.
        recipe = snap.recipe
    fields = {"updates": snap._header.count, "tensors": len(snap.weights)}
    fields["untrained"] = len(snap.untrained)
    if args.json:
        print_json(AGREES, {**fields, "recipe": recipe, "notes": notes})
        return AGREES
    rows = [(f"{name}:", "not kept" if value is None else value) for name, value in fields.items()]
    print_table([("wrote:", args.out), *rows, ("recipe:", recipe)], sys.maxsize)  # For --rule.
    for note in notes:
        print_error(f"Note: {note}")
    return AGREES
