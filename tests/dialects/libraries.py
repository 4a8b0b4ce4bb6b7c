"""Running the stock optimizers on the shared problem. Each returns the parameters step by step."""

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import torch

from .stream import VECTORS


def run_torch(*arguments, **named):
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)  # The dtype of scalars in the state.
    try:
        return _run_torch(*arguments, **named)
    finally:
        torch.set_default_dtype(before)


def _run_torch(kind, clip=None, no_decay=(), problem=VECTORS, **arguments):
    params = {
        name: torch.tensor(start, requires_grad=True) for name, start in problem.start.items()
    }
    groups = [{"params": [p for name, p in params.items() if name not in no_decay]}]
    if no_decay:
        groups.append({"params": [params[name] for name in no_decay], "weight_decay": 0.0})
    optimizer = kind(groups, **arguments)
    getattr(optimizer, "train", lambda: None)()  # Schedule-Free's starts in the other mode.
    lr, path = optimizer.defaults["lr"], []
    for grads, factor in zip(problem.grads, problem.lr_factors, strict=True):
        for name, param in params.items():
            param.grad = torch.tensor(grads[name])
        for group in optimizer.param_groups:
            group["lr"] = lr and lr * factor
        if clip:
            clip(params.values())
        optimizer.step()
        path.append({name: param.detach().numpy().copy() for name, param in params.items()})
    return path


def run_optax(factory, lr, clip=None, problem=VECTORS, **arguments):
    with jax.enable_x64():
        optimizer = factory(lambda count: lr * problem.lr_factors[int(count)], **arguments)
        if clip:
            optimizer = optax.chain(clip, optimizer)
        params = jax.tree.map(jnp.asarray, problem.start)
        state, path = optimizer.init(params), []
        for grads in problem.grads:
            updates, state = optimizer.update(jax.tree.map(jnp.asarray, grads), state, params)
            params = optax.apply_updates(params, updates)
            path.append(jax.tree.map(np.asarray, params))
    return path


def run_optax_anew(factory, lr, problem=VECTORS, **arguments):
    """With a number for each step's lr. Schedule-Free would read a function one step ahead."""
    with jax.enable_x64():
        params = jax.tree.map(jnp.asarray, problem.start)
        state, path = factory(lr, **arguments).init(params), []
        for grads, factor in zip(problem.grads, problem.lr_factors, strict=True):
            updates, state = factory(lr * factor, **arguments).update(grads, state, params)
            params = optax.apply_updates(params, updates)
            path.append(jax.tree.map(np.asarray, params))
    return path


def run_keras(kind, no_decay=(), problem=VECTORS, **arguments):
    before = keras.config.floatx()
    keras.config.set_floatx("float64")  # The dtype of the lr's variable.
    try:
        optimizer = kind(**arguments)
        params = {name: keras.Variable(start, name=name) for name, start in problem.start.items()}
        if no_decay:
            optimizer.exclude_from_weight_decay(var_names=list(no_decay))
        lr, path = float(optimizer.learning_rate.numpy()), []
        for grads, factor in zip(problem.grads, problem.lr_factors, strict=True):
            optimizer.learning_rate = np.float64(lr * factor)
            tensors = [keras.ops.convert_to_tensor(grads[name]) for name in params]
            optimizer.apply(tensors, list(params.values()))
            path.append({name: param.numpy() for name, param in params.items()})
        return path
    finally:
        keras.config.set_floatx(before)
