"""The rate of DP-FedAvg as a compiled JAX program: `python with_jax.py WORKLOAD ROUNDS`.

This is what a researcher would write instead of using fedbound: `jit` of a `vmap` over clients of a
`scan` over local steps. It has the same clip and noise, and no accounting or logs. The time that it
takes to compile is not counted.
"""

import sys
import time
from itertools import pairwise

import jax
import jax.numpy as jnp
from jax import Array, random
from jax.flatten_util import ravel_pytree

from workloads import BATCH, CLIP_NORM, LOCAL_LR, NOISE_MULTIPLIER, ROWS, WORKLOADS, answer

Model = list[tuple[Array, Array]]  # each layer's weight and bias


def main(name: str, rounds: int) -> None:
    work = WORKLOADS[name]
    rows, widths = work.rows(), [*work.shape, *[64] * (work.kind == "mlp"), work.classes]
    data = jnp.asarray(rows["x"]), jnp.asarray(rows["y"])

    def loss(model: Model, features: Array, labels: Array) -> Array:
        for weight, bias in model[:-1]:
            features = jax.nn.relu(features @ weight + bias)
        chances = jax.nn.log_softmax(features @ model[-1][0] + model[-1][1])
        return -jnp.take_along_axis(chances, labels[:, None], 1).mean()

    @jax.jit
    def round_(model: Model, key: Array, features: Array, labels: Array) -> tuple[Model, Array]:
        def local_step(point: Model, batch: Array) -> tuple[Model, None]:
            gradient = jax.grad(loss)(point, features[batch], labels[batch])
            return jax.tree.map(lambda p, g: p - LOCAL_LR * g, point, gradient), None

        def client(batches: Array) -> Model:
            update = jax.tree.map(jnp.subtract, jax.lax.scan(local_step, model, batches)[0], model)
            norm = jnp.sqrt(sum(jnp.sum(part**2) for part in jax.tree.leaves(update)))
            return jax.tree.map(lambda part: part / jnp.maximum(1, norm / CLIP_NORM), update)

        key, who, which, noise = random.split(key, 4)
        cohort = random.choice(who, work.clients, (work.cohort_size, 1, 1), replace=False)
        picks = random.randint(which, (work.cohort_size, work.local_steps, BATCH), 0, ROWS)
        sums = jax.tree.map(lambda part: part.sum(0), jax.vmap(client)(cohort * ROWS + picks))
        (x, unflatten), total = ravel_pytree(model), ravel_pytree(sums)[0]
        total += NOISE_MULTIPLIER * CLIP_NORM * random.normal(noise, total.shape)
        return unflatten(x + total / work.cohort_size), key

    key = random.key(0)
    model = [
        (random.uniform(key, (i, o), minval=-1) / i**0.5, jnp.zeros(o)) for i, o in pairwise(widths)
    ]
    model, key = jax.block_until_ready(round_(model, key, *data))
    started = time.perf_counter()
    for _ in range(rounds):
        model, key = round_(model, key, *data)
    assert jnp.isfinite(model[0][0]).all()  # which also waits for the last round
    answer(rate=rounds * work.cohort_size / (time.perf_counter() - started))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
