"""PPO on CartPole in the manner of PureJaxRL: environment, policy and update in one jitted scan, and nothing else."""

import itertools

import jax
import jax.numpy as jnp
import optax

from benchmarks.speed.meter import assignment

WORKLOAD, METER, OPTIONS = assignment()
ENVS, STEPS = WORKLOAD.batch
EPOCHS, MINIBATCHES = int(WORKLOAD.samples_per_step), ENVS * STEPS // WORKLOAD.batch_size
ITERATIONS = 20  # in each call
ADAM = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(1e-3))


def network(key, outputs):
    sizes = itertools.pairwise([4, *WORKLOAD.hidden, outputs])
    return [
        (jax.random.uniform(jax.random.fold_in(key, index), (a, b), minval=-1) / a**0.5, jnp.zeros(b))
        for index, (a, b) in enumerate(sizes)
    ]


def apply(layers, x):
    for weight, bias in layers[:-1]:
        x = jnp.tanh(x @ weight + bias)
    return x @ layers[-1][0] + layers[-1][1]


def initial(key):
    return jax.random.uniform(key, (ENVS, 4), minval=-0.05, maxval=0.05)


def loss(networks, batch):
    obs, action, old_log_prob, advantage, target = batch
    log_probs = jax.nn.log_softmax(apply(networks[0], obs))
    ratio = jnp.exp(jnp.where(action, log_probs[:, 1], log_probs[:, 0]) - old_log_prob)
    advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    surrogate = jnp.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage).mean()
    entropy = -(jnp.exp(log_probs) * log_probs).sum(-1).mean()
    return -surrogate + 0.5 * ((apply(networks[1], obs)[:, 0] - target) ** 2).mean() - 0.01 * entropy


def iteration(carry, key):
    networks, moments, state, age = carry

    def step(carry, key):
        (state, age), (draw, reset) = carry, jax.random.split(key)
        log_probs = jax.nn.log_softmax(apply(networks[0], state))
        action = jax.random.uniform(draw, (ENVS,)) < jnp.exp(log_probs[:, 1])
        _, speed, angle, spin = state.T
        push = (action * 20.0 - 10 + 0.05 * spin * spin * jnp.sin(angle)) / 1.1
        turn = (9.8 * jnp.sin(angle) - jnp.cos(angle) * push) / (0.5 * (4 / 3 - 0.1 * jnp.cos(angle) ** 2 / 1.1))
        after = state + 0.02 * jnp.stack([speed, push - 0.05 * turn * jnp.cos(angle) / 1.1, spin, turn], -1)
        done = (abs(after[:, 0]) > 2.4) | (abs(after[:, 2]) > 0.2095) | (age >= 499)
        stored = state, action, jnp.where(action, log_probs[:, 1], log_probs[:, 0]), done * 1.0
        return (jnp.where(done[:, None], initial(reset), after), (age + 1) * ~done), stored

    def look_back(later, row):
        return (row[0] + 0.99 * 0.95 * (1 - row[1]) * later,) * 2

    def minibatch(carry, batch):
        change, moments = ADAM.update(jax.grad(loss)(carry[0], batch), carry[1])
        return (optax.apply_updates(carry[0], change), moments), None

    def epoch(carry, key):
        rows = jax.random.permutation(key, STEPS * ENVS).reshape(MINIBATCHES, -1)
        return jax.lax.scan(minibatch, carry, [column[rows] for column in flat])

    play, shuffle = jax.random.split(key)
    (state, age), (obs, action, log_prob, done) = jax.lax.scan(step, (state, age), jax.random.split(play, STEPS))
    value = apply(networks[1], jnp.concatenate([obs, state[None]]))[..., 0]
    surprise = 0.1 + 0.99 * value[1:] * (1 - done) - value[:-1]
    advantage = jax.lax.scan(look_back, jnp.zeros(ENVS), (surprise, done), reverse=True, unroll=16)[1]
    flat = [x.reshape(STEPS * ENVS, *x.shape[2:]) for x in (obs, action, log_prob, advantage, advantage + value[:-1])]
    networks, moments = jax.lax.scan(epoch, (networks, moments), jax.random.split(shuffle, EPOCHS))[0]
    return (networks, moments, state, age), done.mean()


@jax.jit
def train(carry, key):
    carry, ends = jax.lax.scan(iteration, carry, jax.random.split(key, ITERATIONS))
    return carry, 1 / ends.mean().clip(1 / 500)


if __name__ == "__main__":
    actor, critic, first, later = jax.random.split(jax.random.key(OPTIONS.seed), 4)
    networks = network(actor, 2), network(critic, 1)
    carry = networks, ADAM.init(networks), initial(first), jnp.zeros(ENVS)
    for calls in itertools.count(1):
        carry, length = train(carry, jax.random.fold_in(later, calls))
        METER.note([length])
        METER.count(calls * ITERATIONS * ENVS * STEPS, calls * ITERATIONS * EPOCHS * MINIBATCHES)
