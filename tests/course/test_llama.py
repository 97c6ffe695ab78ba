"""The Llama has the published sizes, computes what a Llama does, and trains on CPU devices."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from tpucourse.models import llama
from tpucourse.models.llama import LLAMA_3B, LLAMA_8B, TOY, Llama, described
from tpucourse.models.meshes import cpu_mesh

TEXT = (np.arange(0, 64, 4)[:, None] + np.arange(13)) % TOY.vocab
TOKENS, TARGETS = TEXT[:, :-1], TEXT[:, 1:]


def count(tree):
    return sum(x.size for x in jax.tree.leaves(tree))


@pytest.fixture(scope="module")
def model():
    return jax.jit(lambda: Llama(TOY, nnx.Rngs(0)))()


@pytest.mark.parametrize(
    "config, published", [(LLAMA_8B, 8_030_261_248), (LLAMA_3B, 3_212_749_824)]
)
def test_the_full_sizes_have_the_published_numbers_of_parameters(config, published):
    assert count(described(config)) == published


def by_the_definition(model, tokens):
    """One example's logits, a head at a time in NumPy, with positions as complex rotations."""

    def norm(x, module):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * module.scale[...]

    def turned(x):
        frequencies = TOY.rope_base ** (-np.arange(4) / 4)
        return (x[:, :4] + 1j * x[:, 4:]) * np.exp(1j * np.outer(range(len(x)), frequencies))

    x = np.asarray(model.embed.embedding[...])[tokens]
    for layer in range(TOY.layers):
        block = jax.tree.map(lambda array, layer=layer: array[layer], model.blocks)
        a, mlp, heads = block.attention, block.mlp, []
        q, k, v = (np.asarray(norm(x, a.norm) @ m.kernel[...]) for m in (a.query, a.key, a.value))
        for head in range(TOY.heads):
            own, shared = (np.s_[:, 8 * n : 8 * n + 8] for n in (head, head // 2))
            weights = np.tril(np.exp((turned(q[own]) @ turned(k[shared]).conj().T).real / 8**0.5))
            heads.append(weights / weights.sum(1, keepdims=True) @ v[shared])
        x = x + np.hstack(heads) @ a.out.kernel[...]
        gate, up = (norm(x, mlp.norm) @ m.kernel[...] for m in (mlp.gate, mlp.up))
        x = x + gate / (1 + np.exp(-gate)) * up @ mlp.down.kernel[...]
    return norm(x, model.norm) @ model.unembed[...]


def test_the_logits_are_a_llamas(model):
    logits = jax.jit(lambda model: model(TOKENS) @ model.head())(model)
    np.testing.assert_allclose(logits[3], by_the_definition(model, TOKENS[3]), atol=1e-4)


def test_another_attention_and_a_checkpoint_keep_the_gradient(model):
    other = {
        "attend": partial(jax.nn.dot_product_attention, is_causal=True),
        "wrap": jax.checkpoint,
    }
    plain, changed = (
        jax.jit(jax.grad(partial(llama.loss, **options)))(model, TOKENS, TARGETS)
        for options in ({}, other)
    )
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-6), plain, changed)


@pytest.mark.parametrize(
    "name, width",
    {"query": 32, "key": 16, "value": 16, "attended": 32, "gate": 96, "up": 96}.items(),
)
def test_a_remat_policy_saves_a_value_by_its_name(model, name, width):
    def saved(*names):
        wrap = partial(jax.checkpoint, policy=jax.checkpoint_policies.save_only_these_names(*names))
        loss = partial(llama.loss, tokens=TOKENS, targets=TARGETS, wrap=wrap)
        return count(jax.eval_shape(lambda model: jax.vjp(loss, model)[1], model))

    assert saved(name) - saved() >= TOY.layers * TOKENS.size * width


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_mixed_precision_keeps_activations_in_bfloat16_and_the_loss_in_float32(lora_rank):
    model = described(replace(TOY, dtype=jnp.bfloat16, lora_rank=lora_rank, tied=True))
    assert {x.dtype for x in jax.tree.leaves(model)} == {jnp.dtype("float32")}
    assert jax.eval_shape(lambda model: model(TOKENS), model).dtype == jnp.bfloat16
    assert jax.eval_shape(llama.loss, model, TOKENS, TARGETS).dtype == jnp.float32


def test_adapters_are_float32_beside_frozen_weights_in_bfloat16():
    model = described(replace(LLAMA_8B, param_dtype=jnp.bfloat16, lora_rank=16))
    _, adapters, frozen = nnx.split(model, nnx.LoRAParam, ...)
    assert (count(adapters), count(frozen)) == (41_943_040, 8_030_261_248)
    assert {x.dtype for x in jax.tree.leaves(adapters)} == {jnp.dtype("float32")}
    assert {x.dtype for x in jax.tree.leaves(frozen)} == {jnp.dtype("bfloat16")}


@pytest.mark.parametrize(
    "trained, lora_rank", [(nnx.Param, 0), pytest.param(nnx.LoRAParam, 4, marks=pytest.mark.slow)]
)
def test_it_learns_to_count_with_its_weights_and_batch_split_over_eight_devices(trained, lora_rank):
    mesh = cpu_mesh(data=8)
    config = replace(TOY, lora_rank=lora_rank)

    def split(x):
        return jax.device_put(x, NamedSharding(mesh, P(*[None] * int(np.argmax(x.shape)), "data")))

    model = jax.tree.map(split, jax.jit(lambda: Llama(config, nnx.Rngs(0)))())
    batch = jax.device_put((TOKENS, TARGETS), NamedSharding(mesh, P("data")))
    optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=trained)

    @nnx.jit
    def step(model, optimizer, tokens, targets):
        gradient = nnx.value_and_grad(llama.loss, argnums=nnx.DiffState(0, trained))
        value, grads = gradient(model, tokens, targets)
        optimizer.update(model, grads)
        return value

    losses = [float(step(model, optimizer, *batch)) for _ in range(60)]
    assert losses[0] > np.log(TOY.vocab) and losses[-1] < 1
