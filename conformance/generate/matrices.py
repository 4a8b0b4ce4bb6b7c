"""What only rules that work along axes can get wrong, and recipes that mix rules."""

from collections.abc import Iterator

import numpy as np

from lion_conformance._harness.vectors import Vector, streams
from lion_conformance._harness.vectors.making import record
from lion_core import SGD, Adafactor, AdamW, Clip, Muon, NoDecay, Part, Partition, Schedule


def vectors() -> Iterator[Vector]:
    def stream(**shapes: tuple[int, ...]) -> streams.Stream:
        return streams.random("matrices", steps=2, shapes=shapes)

    muon = Muon(lr=0.01)
    catches = "A product of the wrong side, or a scale from the wrong axis."
    yield record(muon, "tall-and-square", catches, stream(tall=(37, 18), square=(19, 19)))
    catches = "Stacked layers that are made orthogonal as one matrix."
    rule = muon.replace(out_axes=(2, 3), batch_axes=0)
    yield record(rule, "stacked", catches, stream(weight=(3, 7, 2, 3)))

    catches = "A stack of experts that is taken for one matrix, or a kernel for a stack."
    inputs = stream(
        stack=(3, 7, 5), kernel=(7, 3, 2)
    )  # With its outputs last it is no stack either.
    yield record(muon.replace(infer_axes=True), "inferred-axes", catches, inputs)

    catches = "Fused matrices that are made orthogonal as one, or that share one scale."
    yield record(muon.replace(split=(4, 1, 1)), "split", catches, stream(weight=(18, 12)))
    catches = "Variances of the inputs in place of the outputs, or a norm that is not restored."
    rule = muon.replace(normuon_beta=0.9, out_axes=0, ns_coefficients="polar_express")
    yield record(rule, "normuon", catches, stream(weight=(5, 7), kernel=(7, 2, 3)))

    catches = "A product whose partial sums are rounded: these are as large as they can be."
    long = stream(weight=(3, 700))
    long.grads["weight"][...] = 1 - np.abs(long.grads["weight"]) / 8
    yield record(muon, "long-sums", catches, long)

    catches = "Factoring along the wrong axes, or of a tensor that is too small for it."
    factored = Adafactor(factor="largest", min_dim_size_to_factor=4)
    yield record(factored, "least-size", catches, stream(large=(6, 2, 4), small=(3, 9)))

    mixed = Partition.muon(
        ["embed"],
        others=AdamW(3e-3),
        clip=Clip(global_norm=1.0),
        schedule=Schedule("cosine", 9),
        no_decay=NoDecay(max_rank=1),
    )
    catches = "A tensor in the wrong part, or a norm or count for each part."
    inputs = streams.random("matrices", shapes={"embed": (5, 7), **streams.SHAPES})
    yield record(mixed, "muon-with-adamw", catches, inputs)
    catches = "A live lr that multiplies each part's, where it is the first part's own."
    plain = Partition([Part(SGD(0.03), max_rank=1), AdamW(7e-3)])
    yield record(plain, "live-lr", catches, inputs.with_changing_lr(plain.lr))
