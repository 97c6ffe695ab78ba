"""Rules for memory that grows with the batch, the sequence or the depth.

A rule yields a Change only where the evidence shows its cause.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from tpumem.diagnosis.changes import Change, shrink, total
from tpumem.diagnosis.coupling import PAIRWISE
from tpumem.diagnosis.evidence import Evidence, mesh_axes, named, where
from tpumem.diagnosis.flow import dims_of, results_of
from tpumem.diagnosis.lifetimes import Lifetime, phase
from tpumem.diagnosis.roles import slice_dims
from tpumem.diagnosis.spike import writer
from tpumem.model import Op, size

_LARGE = 0.25  # of the peak, or of the largest buffer
_REPEATED = 3
_LONG_LOOP = 16  # trips
_LOSS_TILE = 512  # the default of tiled_cross_entropy
_MOST_PARTS = 4096  # of a batch
_LEAST_VOCABULARY = 1000

_UNSTACK_SCOPE = r"(?<!jit\()\bunstack\b"  # the scope that tpumem.unstack opens
# Where `unstack` itself cuts the batch, as opposed to an op of the function that it calls.
_CUTS_BATCH = re.compile(
    _UNSTACK_SCOPE + r"\)*(/while(/body)?)?(/closed_call)?(/jit\(dynamic_\w+\))?"
    r"/(while|dynamic_slice|dynamic_update_slice|slice|squeeze|reshape|transpose)$"
)
_LOOP_PLUMBING = re.compile(r"dynamic_\w*(slice|index)|/remat2$")  # the last is a barrier
_ATTENTION = re.compile(r"attn|attention|->[\w.]*qk", re.I)

_INDEPENDENT = (
    "examples must not affect each other, as they do in batch normalization or a contrastive loss."
)
_CHECKPOINT = "`jax.checkpoint(body)`"
_FLASH = {
    "tpu": "With q, k and v as [batch, heads, positions, features], call "
    "`flash_attention(q, k, v, sm_scale=q.shape[-1] ** -0.5)` from "
    "jax.experimental.pallas.ops.tpu.flash_attention. On several devices, put it in a "
    "jax.shard_map with check_vma=False.",
    "gpu": "With q, k and v as [batch, positions, heads, features], in bf16 or f16, call "
    '`jax.nn.dot_product_attention(q, k, v, implementation="cudnn")`.',
}
_QUERY_BLOCKS = (
    "With the queries' axis first, and attend scoring one query against all keys, call "
    f"`jax.lax.map(jax.checkpoint(attend), queries, batch_size={_LOSS_TILE})`."
)


def _stands_out(evidence: Evidence, n_bytes: int) -> bool:
    """Whether there is cause to advise on this many bytes, which a flat profile rarely gives."""
    urgent = evidence.spike is not None or evidence.profile.fits is False
    return urgent or n_bytes >= _LARGE * evidence.total_bytes


def _same_size(evidence: Evidence, tops: Sequence[Lifetime]) -> list[Lifetime]:
    """The activations anywhere in the program that are one of `tops`, cast or reshaped."""
    counts = {math.prod(life.dims) for life in tops}
    return [life for life in evidence.activations if math.prod(life.dims) in counts]


def _is_checkpointed(ops: Iterable[Op], loop: Op | None = None) -> bool:
    """Whether nearly all of `ops` run under a jax.checkpoint, which must be inside `loop`."""
    body = f"{loop.scope}/body/" if loop else ""
    scopes = [op.scope.removeprefix(body) for op in ops if op.scope.startswith(body)]
    work = [scope for scope in scopes if "/" in scope and not _LOOP_PLUMBING.search(scope)]
    return sum("checkpoint" in scope for scope in work) > 0.8 * len(work)


# What the forward pass saves


def _saved_by_loops(evidence: Evidence) -> Iterator[Change]:
    loops: dict[str, list[Lifetime]] = defaultdict(list)
    for life in evidence.with_role("saved activations"):
        if life.stacked and life.loop:
            loops[life.loop.name].append(life)
    stacks = max(loops.values(), key=total, default=[])
    if not stacks or not (loop := stacks[0].loop):
        return
    carries, spare = _split_carries(stacks, loop)
    trips = f"each of its {loop.trips} trips{evidence.trips_meaning(loop)}"
    subject = f"the loop{evidence.place(loop)}"
    if spare:
        yield _checkpoint_loop(evidence, spare, subject, trips)
    n, is_all = loop.trips or 1, total(carries) > 0.9 * evidence.total_bytes
    if carries and n >= _LONG_LOOP and (evidence.is_tight or is_all):
        root = math.isqrt(n)
        inner = next((k for k in range(root, root // 2, -1) if n % k == 0), root)
        rest = f", and then the last {n % inner}" if n % inner else ""
        yield Change(
            "nested_scan",
            f"Try nested scans: {subject} keeps its carry for {trips}, "
            f"{size(total(carries))} in all, which a checkpoint on its body does not free.",
            f"Scan over {n // inner} blocks, each a jax.checkpoint around a scan of {inner} "
            f"trips{rest}. That costs one more forward pass.",
            shrink(carries, (inner + n / inner) / n),
        )


def _split_carries(stacks: list[Lifetime], loop: Op) -> tuple[list[Lifetime], list[Lifetime]]:
    """A checkpointed loop still saves what it carries from trip to trip: the smallest such."""
    carried = Counter(shape.dims for shape in (loop.shape.elements if loop.shape else ()))
    carries: list[Lifetime] = []
    spare: list[Lifetime] = []
    for life in reversed(stacks):
        carried[life.dims[1:]] -= 1
        (spare if carried[life.dims[1:]] < 0 else carries).append(life)
    return carries[::-1], spare[::-1]


def _checkpoint_loop(evidence: Evidence, spare: list[Lifetime], subject: str, trips: str) -> Change:
    top = spare[0]
    saves = f"saves {size(total(spare))} for the backward pass, a slice for {trips}"
    ops = evidence.flow.ops
    around = (ops[name] for name in (top.last_user.inside if top.last_user else ()) if name in ops)
    reader = next((op for op in around if op.trips == top.dims[0]), None)
    scope = top.buffer.scope or (top.loop or top.producer).scope  # a cast has none
    if reader and _is_checkpointed(ops.values(), reader):
        cause = f"{subject} has a checkpoint, but its policy still {saves}."
        return _leaner_policy(evidence, cause, spare)
    cause = f"Try a checkpoint inside {subject}: it {saves}."
    if re.search(r"rematted_computation.*/while", scope):
        cause = (
            f"Try moving the checkpoint inside {subject}: it is around the whole loop, so the "
            f"loop is run again and then {saves}."
        )
    return Change("checkpoint", cause, f"Loop over {_CHECKPOINT}.", shrink(spare))


def _leaner_policy(evidence: Evidence, cause: str, saved: list[Lifetime]) -> Change:
    return Change(
        "remat_policy",
        f"Try a remat policy that saves less: {cause}",
        f"The largest part is {named(saved[0].buffer)}{evidence.place(saved[0])}. "
        "`jax.checkpoint(body, policy=None)` saves nothing, which is often called full remat, and "
        '`jax.checkpoint_policies.save_only_these_names("a")` is a policy that saves a few values.',
        shrink(saved),
    )


def _repeated(evidence: Evidence) -> list[list[Lifetime]]:
    """Sets of saved activations that one line made over and over, the largest first."""
    alike: dict[object, list[Lifetime]] = defaultdict(list)
    for life in evidence.with_role("saved activations"):
        if not life.stacked:
            scope = re.sub(r"\d+", "", life.buffer.scope)
            alike[life.dims, life.bytes, life.buffer.source, scope].append(life)
    sets = [found for found in alike.values() if len(found) > 1 and len(found[0].dims) > 1]
    return sorted(sets, key=total, reverse=True)


def _covers_batch(evidence: Evidence, copies: list[Lifetime]) -> bool:
    """Whether copies of a buffer are slices that add up to a batch, and not one for each layer."""
    first, batch = copies[0], evidence.roles.batch
    made = sum(
        any(b.shape == first.buffer.shape and b.source == first.buffer.source for b in chain)
        for chain in evidence.chains
    )
    return not evidence.roles.has_batch(first) and batch in (made, made * first.dims[0])


def is_undone(evidence: Evidence) -> bool:
    """Whether the program has a checkpoint outside any loop that its compiler may have undone."""
    profile = evidence.profile
    is_plain_cpu = profile.platforms == {"cpu"} and profile.origin != "compiled"
    return is_plain_cpu and any("/checkpoint/" in op.scope and not op.inside for op in profile.ops)


def _saved_by_layers(evidence: Evidence) -> Iterator[Change]:
    sets = _repeated(evidence)
    if not sets or is_undone(evidence):
        return
    copies, top = sets[0], sets[0][0]
    if _covers_batch(evidence, copies):
        yield Change(
            "unstack",
            "Try unstacking in place of the Python loop over the batch: the compiler sees that "
            f"loop written out, and keeps {len(copies)} results{where(top.buffer, ' of ')} at once "
            "for the backward pass.",
            "Give its body to tpumem.unstack.",
            shrink(copies[1:]),
        )
        return
    # Each layer still keeps its input, taken to be the smallest wide set with the fewest axes.
    widths = [s for s in sets if len(s) >= len(copies) - 1 and 32 * s[0].bytes >= top.bytes]
    inputs = min(widths, key=lambda found: (len(found[0].dims), found[0].bytes))
    inner = [life for found in sets if found is not inputs for life in found[1:]]
    waits = f"{len(copies)} copies of {named(top.buffer)}{evidence.place(top, folded=True)}"
    users = [life.last_user for life in copies if life.last_user]
    if _is_checkpointed(op for op in users if phase(op) == "backward"):
        cause = f"the layers have a checkpoint, but its policy still saves {waits}."
        if inner:
            yield _leaner_policy(evidence, cause, inner)
    elif total(inner) > total(inputs):
        yield Change(
            "checkpoint",
            f"Try a checkpoint around each layer: {waits} wait for the backward pass.",
            f"Call {_CHECKPOINT} for each layer's body, or use Flax's remat.",
            shrink(inner),
        )
    elif len(inputs) >= _REPEATED or evidence.coupling:
        n, block = len(inputs), round(math.sqrt(len(inputs)))
        is_short = n < 4
        layers = "all the layers but the last" if is_short else f"every {block} layers"
        yield Change(
            "checkpoint",
            f"Try one checkpoint around {layers}: {waits} wait for the backward pass.",
            f"Make those layers the body of {_CHECKPOINT}. A checkpoint keeps its input, so one "
            "around each single layer would free less.",
            shrink(inner) | shrink(inputs, (n - 1 if is_short else n / block + block - 1) / n),
        )


# Large activations


def _unstack_batch(evidence: Evidence) -> Iterator[Change]:
    roles = evidence.roles
    batched = [
        life
        for life in evidence.at_peak
        if roles.has_batch(life) and len(life.dims) > 1 and not life.stacked
        if not re.search(_UNSTACK_SCOPE, life.buffer.scope)
        if not roles.original(life)  # a copy of the input stays whole
    ]
    if not batched or not roles.batch or roles.batch == 1 or evidence.coupling:
        return
    top = batched[0]
    tower = [life for life in batched if life.bytes >= _LARGE * top.bytes]
    if _stands_out(evidence, top.bytes):
        yield Change(
            "unstack",
            f"Try unstacking the batch: {named(top.buffer)}{evidence.place(top)} holds all "
            f"{roles.batch} examples at once.",
            "Put the code that makes and uses it in a function, and wrap that as in "
            "`tpumem.unstack(loss, in_axes=(0, None, 0))`, with None for the weights."
            + (" Pass batch_shards if the batch is split." if evidence.devices > 1 else ""),
            shrink(_same_size(evidence, tower), 1 / roles.batch),
            "this may save nothing if examples affect each other, as they do in batch "
            "normalization or a contrastive loss.",
        )


def _chunk_sequence(evidence: Evidence) -> Iterator[Change]:
    """For one example, which has no batch left to unstack."""
    roles, length = evidence.roles, evidence.roles.sequence
    if not length or length < 4 * _LOSS_TILE:
        return
    for top in evidence.at_peak:
        is_unstacked = evidence.is_tight and re.search(_UNSTACK_SCOPE, top.buffer.scope)
        is_one = roles.batch == 1 or is_unstacked
        rest = [n for n in top.dims if n > 1]
        if not (is_one and roles.is_activation(top) and length in rest and not top.stacked):
            continue
        rest.remove(length)
        if len(rest) == 1 and rest[0] in roles.weight_lengths and not is_scores(evidence, top):
            if evidence.is_tight or top.bytes >= 0.4 * evidence.total_bytes:
                yield Change(
                    "chunk_sequence",
                    f"Try chunking the sequence: {named(top.buffer)}{evidence.place(top)} is for "
                    f"one example, and holds all its {length} positions at once.",
                    "Put the code that makes and uses it in a function, and wrap that along the "
                    f"sequence, as in `tpumem.unstack(loss, (1, None, 1), chunk={_LOSS_TILE})`.",
                    shrink(_same_size(evidence, [top]), _LOSS_TILE / length),
                    "this helps only for code that treats each position alone, as a loss or an "
                    "MLP does and attention does not.",
                )
            return


def _is_logits(evidence: Evidence, life: Lifetime, words: int) -> bool:
    """Logits have a row for each integer label, and the forward pass only reduces their rows."""
    roles, flow, count = evidence.roles, evidence.flow, math.prod(life.dims)
    if words not in roles.weight_lengths or count // words not in roles.label_counts:
        return False
    made = {name: dims_of(op) for name, op in flow.ops.items()}
    alike = {name for name, dims in made.items() if words in dims and math.prod(dims) == count}
    forward = (op for op in flow.ops.values() if phase(op) == "forward")
    readers = (op for op in forward if not alike.isdisjoint(op.operands))
    results = (dims for op in readers for dims in results_of(op) if words not in dims)
    return all(math.prod(dims) <= count // words for dims in results)


def _tile_loss(evidence: Evidence) -> Iterator[Change]:
    if not evidence.flow.has_gradient or not evidence.profile.has_program:
        return
    for top in evidence.at_peak[:10]:
        words = max(top.dims, key=lambda n: (n in evidence.roles.weight_lengths, n), default=0)
        if words < _LEAST_VOCABULARY or top.stacked or not evidence.roles.is_activation(top):
            continue
        if _stands_out(evidence, top.bytes) and _is_logits(evidence, top, words):
            tokens = math.prod(top.dims) // words
            action = "Call `tpumem.tiled_cross_entropy(hidden, weights, labels)`."
            if evidence.devices > 1:
                action += (
                    " Pass batch_shards if the batch is split. If the vocabulary is, "
                    "tpumem.vocab_parallel_cross_entropy sends less."
                )
            yield Change(
                "tiled_loss",
                f"Try a loss that never holds all the logits: {named(top.buffer)}"
                f"{evidence.place(top)} has {words} scores for each of {tokens} tokens.",
                action,
                shrink(_same_size(evidence, [top]), min(1, 2 * _LOSS_TILE / tokens)),
                "the results are kept only if your loss is softmax cross-entropy, and you pass on "
                "its mask, label smoothing and reduction.",
            )
            return


def is_scores(evidence: Evidence, life: Lifetime) -> bool:
    """Whether it has two axes of one length, for queries and keys, and some sign of attention."""
    dims, roles = slice_dims(life), evidence.roles
    twice = [n for n, count in Counter(dims).items() if count > 1 and n >= 128]
    if not twice or len(dims) < 3 or not roles.is_activation(life):
        return False
    length = max(twice)
    has_heads = len(dims) > 3 or math.prod(dims) > (roles.batch or math.inf) * length**2
    is_plain = length not in roles.weight_lengths
    ops = [life.buffer.op, *([life.last_user] if life.last_user else [])]
    if any(_ATTENTION.search(op.scope) for op in ops):
        others = [n for n in dims if n != length]
        return (has_heads or is_plain) and all(n < length for n in others[1:])
    # Where a weight has an axis of that length too, an axis of experts would look like heads.
    experts = {dims[0] for dims in map(dims_of, roles.arguments("parameters")) if len(dims) == 3}
    is_by_head = dims[-2:] == (length, length) and dims[-3] not in experts | {roles.batch}
    return length == roles.sequence and has_heads and (is_plain or is_by_head)


def _flash_attention(evidence: Evidence) -> Iterator[Change]:
    at_peak = [life for life in evidence.at_peak if is_scores(evidence, life)]
    if not at_peak or not _stands_out(evidence, total(at_peak)):
        return
    top, platform = at_peak[0], "".join(evidence.profile.platforms)
    kernel = _FLASH.get(platform)  # the CPU has none
    yield Change(
        "flash_attention",
        f"Try attention in blocks: {named(top.buffer)}{evidence.place(top)} looks like its score "
        f"for every pair of positions, and such arrays take {size(total(at_peak))}.",
        kernel or _QUERY_BLOCKS,
        shrink(
            (life for life in evidence.activations if is_scores(evidence, life)),
            0 if kernel else min(1, _LOSS_TILE / max(top.dims)),
        ),
        "its rounding differs, and it must support your mask, bias and dropout." if kernel else "",
    )


def _accumulate(evidence: Evidence) -> Iterator[Change]:
    roles = evidence.roles
    batch = roles.batch or 1
    if batch == 1 or not evidence.is_tight or not evidence.flow.has_gradient:
        return
    if evidence.coupling and evidence.coupling.does == PAIRWISE:  # parts would give another loss
        return
    batched = filter(roles.grows_with_batch, evidence.activations)
    held = total(life for life in evidence.at_peak if roles.grows_with_batch(life))
    added = max(0, total(evidence.trained) - total(evidence.with_role("gradients")))
    limit = evidence.limit_bytes if math.isfinite(evidence.limit_bytes) else 0
    room = 0.9 * limit - (evidence.total_bytes - held + added)
    steps = next(
        (k for k in range(2, min(batch, _MOST_PARTS)) if batch % k == 0 and held / k <= room), batch
    )
    own_statistics = "the results will change, since each part gets its own batch statistics."
    yield Change(
        "accumulate",
        f"Try gradient accumulation: {size(held)} of the peak grows with the batch of {batch}.",
        f"Take the gradient of {steps} parts of the batch in a jax.lax.scan, add them up, and "
        "update once.",
        shrink(batched, 1 / steps),
        own_statistics if evidence.coupling else f"{_INDEPENDENT} A mean is over the whole batch.",
        added,
    )


def _narrow_activations(evidence: Evidence) -> Iterator[Change]:
    def is_wide(life: Lifetime) -> bool:
        is_f32 = life.buffer.shape is not None and life.buffer.shape.dtype == "f32"
        return is_f32 and evidence.roles.has_batch(life)

    profile = evidence.profile
    has_bf16 = any(buffer.shape and buffer.shape.dtype == "bf16" for buffer in profile.buffers)
    if has_bf16 and profile.platforms == {"cpu"}:  # its compiler is what widened them
        return
    wide = list(filter(is_wide, evidence.at_peak))
    # A few large f32 arrays, such as the logits and their gradient, are wide on purpose.
    if evidence.is_tight and wide and total(wide[_REPEATED:]) >= _LARGE * wide[0].bytes:
        yield Change(
            "bf16",
            f"Try computing in bf16: {size(total(wide))} of activations are f32.",
            "Cast the inputs and weights to bfloat16 in the forward pass, and keep the "
            "parameters and the loss in f32.",
            shrink(filter(is_wide, evidence.activations), 0.5),
            "this changes the results, since bf16 has about three digits.",
        )


# Collectives


def pass_batch_shards(evidence: Evidence) -> Change | None:
    gathers = [c for c in evidence.collectives if c.kind == "all-gather"]
    if not (gathers := [c for c in gathers if _CUTS_BATCH.search(c.op.scope)]):
        return None
    worst = max(gathers, key=lambda collective: collective.total_bytes)
    names = {collective.op.name for collective in gathers}
    times = f" {worst.executions} times" if worst.executions > 1 else ""
    return Change(
        "batch_shards",
        f"Pass batch_shards={worst.group_size or 'n'} to tpumem.unstack: the batch is split over "
        f"{mesh_axes(worst.mesh_axes) or 'cores'}, and to slice it every core gathers all "
        f"{size(worst.bytes)} of it{times}.",
        "With batch_shards, each core slices its own part.",
        shrink(life for life in evidence.lifetimes if any(b.op.name in names for b in life.chain)),
    )


def _reshard_result(evidence: Evidence) -> Iterator[Change]:
    roles = evidence.roles
    top = next((x for x in evidence.at_peak if x.buffer.op.collective and roles.has_batch(x)), None)
    collective = writer(top.buffer, evidence.collectives) if top else None
    if not top or not collective or collective.kind not in ("all-reduce", "all-gather"):
        return
    copies = collective.group_size or 1
    if copies > 1 and (roles.batch or 1) % copies == 0 and _stands_out(evidence, top.bytes):
        yield Change(
            "reshard",
            f"Try resharding: after the {collective.kind}, {copies} cores hold the same "
            f"{size(top.bytes)}.",
            f"Split the batch over {mesh_axes(collective.mesh_axes) or 'them'} instead, so that "
            f"each holds its own part and the {collective.kind} is not needed.",
            shrink([top], 1 / copies),
        )


RULES = (
    _saved_by_loops,
    _saved_by_layers,
    _unstack_batch,
    _chunk_sequence,
    _tile_loss,
    _flash_attention,
    _accumulate,
    _narrow_activations,
    _reshard_result,
)
