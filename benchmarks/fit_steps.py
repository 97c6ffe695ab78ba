"""Steps for `benchmarks.fit`, each written plainly and rewritten by hand.

`STEPS[name](by_hand, small)` gives a step and a function that makes its arguments. At the small
size a step runs on a CPU, which is how the tests compare its values.
"""

from functools import partial

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import tpumem

ADAM = optax.adamw(1e-3)
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def training_step(loss, microbatches=1):
    """Adam on `loss(params, batch)`, with gradient accumulation if asked."""

    def step(params, state, batch):
        if microbatches == 1:
            value, grads = jax.value_and_grad(loss)(params, batch)
        else:

            def add(total, part):
                return jax.tree.map(jnp.add, total, jax.value_and_grad(loss)(params, part)), None

            parts = jax.tree.map(lambda x: x.reshape(microbatches, -1, *x.shape[1:]), batch)
            total, _ = lax.scan(add, (0.0, jax.tree.map(jnp.zeros_like, params)), parts)
            value, grads = jax.tree.map(lambda x: x / microbatches, total)
        updates, state = ADAM.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    return jax.jit(step, donate_argnums=(0, 1))


def with_adam(params, batch):
    return params, ADAM.init(params), batch


def tokens_of(batch, length, words):
    return jax.random.randint(jax.random.key(1), (batch, length + 1), 0, words)


def llama_weights(layers, width, words):
    shapes = dict.fromkeys("qkvo", (width, width))
    shapes |= {"gate": (width, 3 * width), "up": (width, 3 * width), "down": (3 * width, width)}
    keys = iter(jax.random.split(jax.random.key(0), 9))
    return {
        "embed": jax.random.normal(next(keys), (words, width)),
        "head": jax.random.normal(next(keys), (width, words)) / width,
        "layers": {
            n: jax.random.normal(next(keys), (layers, *s)) / width for n, s in shapes.items()
        },
    }


def rms_norm(x):
    scale = lax.rsqrt(jnp.mean(jnp.square(x.astype(jnp.float32)), -1, keepdims=True) + 1e-6)
    return (x * scale).astype(x.dtype)


def attend(q, k, v, first=0):
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=jnp.float32)
    is_past = first + jnp.arange(q.shape[1])[:, None] >= jnp.arange(k.shape[1])
    weights = jax.nn.softmax(jnp.where(is_past, scores / q.shape[-1] ** 0.5, -1e30))
    return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(v.dtype), v)


def attend_in_blocks(q, k, v, block):
    def one(first):
        return attend(lax.dynamic_slice_in_dim(q, first, block, 1), k, v, first)

    blocks = lax.map(jax.checkpoint(one), jnp.arange(0, q.shape[1], block))
    return jnp.moveaxis(blocks, 0, 1).reshape(q.shape)


def llama_layer(x, w, heads, attention=attend):
    w, h = jax.tree.map(lambda a: a.astype(x.dtype), w), rms_norm(x)
    q, k, v = ((h @ w[name]).reshape(*x.shape[:2], heads, -1) for name in "qkv")
    x += attention(q, k, v).reshape(x.shape) @ w["o"]
    h = rms_norm(x)
    return x + (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"]


def llama_loss(params, tokens, layer, dtype, blocks=1, constrain=lambda x: x):
    x = constrain(params["embed"][tokens[:, :-1]].astype(dtype))
    x, _ = lax.scan(lambda x, w: (constrain(layer(x, w)), None), x, params["layers"])
    x, head = rms_norm(x), params["head"].astype(dtype)

    def summed(x, labels):
        return cross_entropy(jnp.dot(x, head, preferred_element_type=jnp.float32), labels).sum()

    if blocks == 1:
        return summed(x, tokens[:, 1:]) / tokens[:, 1:].size
    if isinstance(sharding := getattr(constrain, "keywords", {}).get("shardings"), NamedSharding):
        head = lax.with_sharding_constraint(head, sharding.update(spec=P()))  # gather it once
    in_blocks = tpumem.unstack(summed, in_axes=1, chunk=x.shape[1] // blocks)
    return in_blocks(x, tokens[:, 1:]) / tokens[:, 1:].size


def scanned_transformer(by_hand, small):
    layers, width, words, batch, length = (3, 32, 64, 8, 16) if small else (8, 512, 32000, 32, 1024)
    layer = partial(llama_layer, heads=8)
    loss = partial(llama_loss, layer=layer, dtype=jnp.float32 if small else jnp.bfloat16)
    return (
        training_step(loss, microbatches=batch // 2 if by_hand else 1),
        lambda: with_adam(llama_weights(layers, width, words), tokens_of(batch, length, words)),
    )


def one_long_sequence(by_hand, small):
    layers, width, words, length = (2, 32, 64, 256) if small else (4, 512, 32000, 16384)
    layer = partial(llama_layer, heads=8)
    if by_hand:
        layer = jax.checkpoint(
            partial(layer, attention=partial(attend_in_blocks, block=length // 32))
        )
    dtype = jnp.float32 if small else jnp.bfloat16
    loss = partial(llama_loss, layer=layer, dtype=dtype, blocks=16 if by_hand else 1)
    return (
        training_step(loss),
        lambda: with_adam(llama_weights(layers, width, words), tokens_of(1, length, words)),
    )


def fsdp_llama(by_hand, small):
    layers, width, words, batch, length = (
        (2, 32, 64, 32, 16) if small else (16, 2048, 64000, 32, 2048)
    )
    auto = (jax.sharding.AxisType.Auto,)
    mesh = jax.make_mesh((8,), ("fsdp",), auto) if small else tpumem.mesh("v5e-8", fsdp=8)
    rows = NamedSharding(mesh, P("fsdp"))
    layer = partial(llama_layer, heads=16)
    loss = partial(
        llama_loss,
        layer=jax.checkpoint(layer) if by_hand else layer,
        dtype=jnp.float32 if small else jnp.bfloat16,
        blocks=8 if by_hand else 1,
        constrain=partial(lax.with_sharding_constraint, shardings=rows),
    )

    def arguments():
        return with_adam(llama_weights(layers, width, words), tokens_of(batch, length, words))

    def sharding(x):
        return NamedSharding(mesh, P(*[None] * (x.ndim - 2), "fsdp") if x.ndim else P())

    shardings = jax.tree.map(sharding, jax.eval_shape(arguments))
    step = jax.jit(
        training_step(loss).__wrapped__,
        in_shardings=shardings,
        out_shardings=(*shardings[:2], None),
        donate_argnums=(0, 1),
    )
    return step, arguments


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, mask):
        width = x.shape[-1]
        x += nn.MultiHeadDotProductAttention(8)(nn.LayerNorm()(x), mask=mask)
        return x + nn.Dense(width)(nn.gelu(nn.Dense(4 * width)(nn.LayerNorm()(x))))


class GPT(nn.Module):
    layers: int
    width: int
    words: int

    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(self.words, self.width)
        x, mask = embed(tokens), nn.make_causal_mask(tokens)
        for _ in range(self.layers):
            x = Block()(x, mask)
        return embed.attend(nn.LayerNorm()(x))


def unrolled_transformer(by_hand, small):
    layers, width, words, batch, length = (2, 32, 64, 8, 16) if small else (4, 512, 32000, 16, 1024)
    model = GPT(layers, width, words)

    def loss(params, tokens):
        return cross_entropy(model.apply(params, tokens[:, :-1]), tokens[:, 1:]).mean()

    def arguments():
        tokens = tokens_of(batch, length, words)
        return with_adam(model.init(jax.random.key(0), tokens[:1]), tokens)

    return training_step(loss, microbatches=batch if by_hand else 1), arguments


def hugging_face_gpt2(by_hand, small, layers=4):
    """With dropout and a masked mean. It needs transformers 4, the last with Flax models."""
    from transformers import FlaxGPT2LMHeadModel, GPT2Config

    sizes = {"n_layer": 2, "n_embd": 48, "vocab_size": 64, "n_positions": 16} if small else {}
    config = GPT2Config(**{"n_layer": layers} | sizes)
    model = FlaxGPT2LMHeadModel(
        config, dtype=jnp.float32 if small else jnp.bfloat16, _do_init=False
    )

    def loss(params, batch):
        tokens, mask, keys = batch
        logits = model(tokens, params=params, dropout_rng=keys[0], train=True).logits
        losses = cross_entropy(logits[:, :-1].astype(jnp.float32), tokens[:, 1:])
        return (losses * mask[:, 1:]).sum() / mask[:, 1:].sum()

    def arguments():
        tokens = tokens_of(16, config.n_positions - 1, config.vocab_size)
        keys = jax.random.split(jax.random.PRNGKey(2), len(tokens))
        params = model.init_weights(jax.random.PRNGKey(0), (1, 1))
        return with_adam(params, (tokens, (tokens > 3).astype(jnp.float32), keys))

    return training_step(loss, microbatches=8 if by_hand else 1), arguments


class Residual(nn.Module):
    features: int
    stride: int

    @nn.compact
    def __call__(self, x):
        conv = partial(nn.Conv, self.features, use_bias=False)
        norm = partial(nn.BatchNorm, use_running_average=False)
        y = norm()(conv((3, 3))(nn.relu(norm()(conv((3, 3), self.stride)(x)))))
        return nn.relu(y + (x if x.shape == y.shape else norm()(conv((1, 1), self.stride)(x))))


class ResNet(nn.Module):
    block: type
    width: int
    depth: int

    @nn.compact
    def __call__(self, x):
        x = nn.Conv(self.width, (4, 4), 4)(x)
        for stage in range(3):
            for i in range(self.depth):
                x = self.block(
                    self.width << stage, 2 if stage and not i else 1, name=f"{stage}_{i}"
                )(x)
        return nn.Dense(10)(x.mean((1, 2)))


def resnet(by_hand, small):
    width, depth, batch, side = (8, 1, 8, 16) if small else (128, 4, 256, 224)
    model = ResNet(nn.remat(Residual) if by_hand else Residual, width, depth)

    @partial(jax.jit, donate_argnums=(0, 1))
    def step(variables, state, images, labels):
        def loss(params):
            logits, new = model.apply(variables | {"params": params}, images, mutable="batch_stats")
            return cross_entropy(logits, labels).mean(), new

        (value, new), grads = jax.value_and_grad(loss, has_aux=True)(variables["params"])
        updates, state = ADAM.update(grads, state, variables["params"])
        return new | {"params": optax.apply_updates(variables["params"], updates)}, state, value

    def arguments():
        images = jax.random.normal(jax.random.key(1), (batch, side, side, 3))
        variables = model.init(jax.random.key(0), images[:1])
        return variables, ADAM.init(variables["params"]), images, jnp.arange(batch) % 10

    return step, arguments


class Mixer(nnx.Module):
    def __init__(self, patches, width, rngs):
        self.norms = nnx.List([nnx.LayerNorm(width, rngs=rngs) for _ in range(2)])
        self.across = nnx.Linear(patches, patches, rngs=rngs)
        self.up, self.down = (
            nnx.Linear(width, 4 * width, rngs=rngs),
            nnx.Linear(4 * width, width, rngs=rngs),
        )
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        x += self.across(self.norms[0](x).mT).mT
        return x + self.down(self.dropout(nnx.gelu(self.up(self.norms[1](x)))))


def nnx_mixer(by_hand, small):
    layers, patches, width, batch = (2, 8, 16, 8) if small else (8, 256, 512, 256)
    run = nnx.remat(Mixer.__call__) if by_hand else Mixer.__call__

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, x):
        def loss(model):
            y = x
            for layer in model:
                y = run(layer, y)
            return jnp.mean(jnp.square(y - x))

        value, grads = nnx.value_and_grad(loss)(model)
        optimizer.update(model, grads)
        return value

    def arguments():
        rngs = nnx.Rngs(0)
        model = nnx.List([Mixer(patches, width, rngs) for _ in range(layers)])
        x = jax.random.normal(jax.random.key(1), (batch, patches, width))
        return model, nnx.Optimizer(model, ADAM, wrt=nnx.Param), x

    return step, arguments


def equinox_two_towers(by_hand, small):
    """A contrastive loss: no example's gradient is known until all have been embedded."""
    width, depth, batch, length = (16, 2, 16, 4) if small else (1024, 6, 4096, 64)

    def embed(tower, xs):
        def one(x):
            pooled = jax.vmap(tower)(x).mean(0)
            return pooled / jnp.linalg.norm(pooled)

        return (
            lax.map(jax.checkpoint(one), xs, batch_size=batch // 16)
            if by_hand
            else jax.vmap(one)(xs)
        )

    def loss(towers, pairs):
        left, right = map(embed, towers, pairs)
        return cross_entropy(20 * left @ right.T, jnp.arange(batch)).mean()

    @eqx.filter_jit(donate="all-except-first")
    def step(pairs, towers, state):
        value, grads = eqx.filter_value_and_grad(loss)(towers, pairs)
        updates, state = ADAM.update(grads, state, eqx.filter(towers, eqx.is_array))
        return eqx.apply_updates(towers, updates), state, value

    def arguments():
        keys = jax.random.split(jax.random.key(0), 4)
        towers = [eqx.nn.MLP(128, 128, width, depth, jax.nn.gelu, key=key) for key in keys[:2]]
        pairs = [jax.random.normal(key, (batch, length, 128)) for key in keys[2:]]
        return pairs, towers, ADAM.init(eqx.filter(towers, eqx.is_array))

    return step, arguments


def long_simulation(by_hand, small):
    """The gradient of a wave's last state with respect to its speed at each point."""
    side, block = (16, 6) if small else (512, 60)

    def loss(speed, start):
        def advance(state, _):
            old, now = state
            around = sum(jnp.roll(now, shift, axis) for shift in (1, -1) for axis in (0, 1))
            return (now, 2 * now - old + jnp.tanh(speed * (around - 4 * now))), None

        def run(state, trips):
            return lax.scan(advance, state, length=trips)[0]

        if by_hand:
            inner = jax.checkpoint(lambda state, _: (run(state, block), None))
            return jnp.sum(lax.scan(inner, (start, start), length=block)[0][1] ** 2)
        return jnp.sum(run((start, start), block**2)[1] ** 2)

    def arguments():
        return jnp.full((side, side), 0.1), jax.random.normal(jax.random.key(0), (side, side))

    return jax.jit(jax.value_and_grad(loss)), arguments


def nearest_neighbours(by_hand, small):
    """No gradient: each query's label, by a kernel-weighted vote of all the points."""
    queries, points = (96, 64) if small else (60_000, 50_000)

    def step(qs, xs, labels):
        def vote(q):
            distances = jnp.sum(xs**2, -1) - 2 * xs @ q
            return jax.nn.softmax(-distances / 100) @ labels, jnp.argmin(distances)

        return lax.map(vote, qs, batch_size=queries // 48) if by_hand else jax.vmap(vote)(qs)

    def arguments():
        sizes = ((queries, 256), (points, 256), (points, 128))
        return tuple(jax.random.normal(jax.random.key(i), size) for i, size in enumerate(sizes))

    return step, arguments


STEPS = {
    "Unrolled transformer (Linen)": unrolled_transformer,
    "Scanned transformer": scanned_transformer,
    "Hugging Face's Flax GPT-2, 4 layers": hugging_face_gpt2,
    "MLP-Mixer with dropout (NNX)": nnx_mixer,
    "Contrastive towers (Equinox)": equinox_two_towers,
    "ResNet with BatchNorm": resnet,
    "One sequence of 16,384": one_long_sequence,
    "Simulation of 3,600 steps": long_simulation,
    "Nearest neighbours, no gradient": nearest_neighbours,
    "FSDP Llama on a v5e-8": fsdp_llama,
}
