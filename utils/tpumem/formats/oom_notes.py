"""What a message means and what to do about it, in the terms of the framework that printed it.

These are the notes that need only the message's words and figures. What its buffers call for is
left to `tpumem.diagnose`.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tpumem.formats.pasted import pattern
from tpumem.model import Buffer, GiB, KiB, MiB, Shape, listing, printed_size
from tpumem.model.device import USABLE_HBM

Figures = Mapping[str, int]

SMALL_PROGRAM_BYTES = GiB  # every accelerator holds this much

_MOST_VMEM = 128 * MiB  # of any TPU
_TOTALS = {
    "total": "total",
    "reserved": "reserved",
    "allocated": "already allocated",
    "program": "program",
    "arguments": "arguments",
    "outputs": "outputs",
    "aliased": "outputs that reuse arguments",
    "temporaries": "temporaries",
    "constants": "constants",
    "code": "code",
    "padding": "padding",
    "fragmentation": "fragmentation",
}


@dataclass(frozen=True)
class Framework:
    name: str
    signs: str
    to_free: str  # how to get back the memory that other arrays hold


# vLLM runs on JAX or on PyTorch, and PyTorch/XLA once logged as TensorFlow, so the order counts.
_FRAMEWORKS = (
    Framework(
        "vLLM",
        r"vllm|tpu_inference|gpu.memory.utilization|EngineCore",
        "In vLLM the KV cache takes what the weights leave, so lower gpu_memory_utilization, or "
        "else max_model_len or max_num_batched_tokens.",
    ),
    Framework(
        "PyTorch/XLA",
        r"torch.xla|Bad StatusOr access|xla_client/|XRT(?:Compile|Execute)|aten__|xla__\w",
        "In PyTorch/XLA, use a smaller batch, or shard the model with FSDP. If the first steps "
        "ran, look for tensors that are kept from step to step, such as a list of losses.",
    ),
    Framework(
        "TensorFlow",
        r"tensorflow[./](?:python|contrib)|:tensorflow:|tf\.keras|ResourceExhaustedError"
        r"|__inference_|TPUReplicate|OOM when allocating tensor"
        r"|op_type=.(?-i:[A-Z])|/job:worker/",
        "In TensorFlow, drop the models and tensors that are no longer needed, or use a smaller "
        "batch.",
    ),
    Framework(
        "another XLA front end",
        r"Reactant|\bEXLA\b|gomlx",
        "Drop the arrays that are no longer needed, or use a smaller batch.",
    ),
)
JAX = Framework(
    "",
    r"jaxlib|jax[./](?:_src|errors)|op_name=.(?:p?jit|pmap|xmap)\(",
    "Delete those that are no longer needed; in JAX, jax.live_arrays() lists them. If all are "
    "needed, use a smaller batch, or shard them over more devices.",
)


def framework_of(text: str) -> Framework:
    """JAX, unless the text shows another and not JAX, whose logs may have TensorFlow's lines."""
    ranked = (_FRAMEWORKS[0], JAX, *_FRAMEWORKS[1:])
    return next((each for each in ranked if pattern(each.signs).search(text)), JAX)


def no_curve(can_compile: bool) -> str:
    lack = "A message has no curve and no lifetimes. For those,"
    if not can_compile:
        return f"{lack} run with XLA_FLAGS=--xla_dump_to=FOLDER, and give tpumem that folder."
    return (
        f"{lack} compile the same JAX function with tpumem.profile, which works on a program that "
        "does not fit and needs no TPU. `tpumem run --fit` does so for a whole script, and looks "
        "for a rewrite that fits."
    )


def totals(figures: Figures) -> Iterator[str]:
    parts = [
        f"{said} {printed_size(figures[key])}" for key, said in _TOTALS.items() if key in figures
    ]
    if parts:
        yield f"The message's figures: {', '.join(parts)}."
    if 2 * figures.get("padding", 0) > figures.get("temporaries", math.inf):
        yield "Most of the temporaries is padding, which comes from arrays with a short last axis."
    if figures.get("arguments") == 0 and figures.get("program"):
        yield "Where this form gives the arguments as 0, the program's figure may include them."
    if figures.get("reserved") and figures.get("total") == figures.get(
        "used", figures.get("total")
    ):
        both = (
            "the total and the limit both include" if "limit" in figures else "the total includes"
        )
        yield f"In this form of the message, {both} reserved memory."


def sparse_core(figures: Figures) -> str:
    dense, sparse = figures["tensorcore"], figures["sparsecore"]
    shares = (
        f"The TensorCore's part of the program needs {printed_size(dense)} and the SparseCore's "
        f"{printed_size(sparse)}, from the same HBM."
    )
    if sparse < dense:
        return f"{shares} Start with the TensorCore's: the model's dense arrays and activations."
    return (
        f"{shares} Start with the SparseCore's, which is for embeddings: check that the tables are "
        "sharded over all chips, and that the limits on ids for each partition are not too high."
    )


def on_chip(space: str, figures: Figures, buffers: tuple[Buffer, ...], text: str) -> Iterator[str]:
    """For any memory but HBM."""
    wanted, limit, over = (figures.get(key) for key in ("used", "limit", "over"))
    words = [(wanted, "{} wanted"), (limit, "a limit of {}"), (over, "over by {}")]
    sizes = ", ".join(said.format(printed_size(n)) for n, said in words if n)
    what = (
        "the host's memory" if space == "host" else f"{space.upper()}, a small memory on the chip"
    )
    yield f"This is not an HBM problem. What ran out is {what}{sizes and ': '}{sizes}."
    if space == "host":
        yield "Offload less to the host, or spread the program over more hosts."
        return
    is_kernel = pattern("pallas|tpu_custom_call|window allocation|mosaic").search(text)
    largest = max(buffers, key=lambda buffer: buffer.bytes, default=None)
    is_spill = largest is not None and "spill" in largest.name
    if is_spill:
        yield (
            "The largest part is register allocator spill slots: values that one op computes and "
            "cannot keep in registers."
        )
    # The scoped limit is a setting. The other limit is the size of the memory itself.
    is_scoped = space == "vmem" and pattern("scoped (?:allocation|vmem)").search(text)
    can_raise = bool(is_scoped) and (wanted or 0) < _MOST_VMEM
    if is_kernel:
        yield _kernel(space, wanted, can_raise or not limit)
    elif can_raise:
        kib = -(-wanted // MiB) * KiB + KiB if wanted else "N"
        yield (
            "The message names no Pallas kernel. If the chip has that much VMEM, raise the limit "
            f"with LIBTPU_INIT_ARGS=--xla_tpu_scoped_vmem_limit_kib={kib}. If the op is a kernel "
            "after all, its vmem_limit_bytes does the same, and smaller blocks need less."
        )
    elif buffers or pattern("XLA label:").search(text):
        yield (
            "The message names no Pallas kernel, so the code is likely the compiler's own. Try a "
            "newer libtpu, or other sizes for the op that fails, and report it to XLA if it stays."
        )
    else:
        yield (
            "The rest of the message names the op. If that is a Pallas kernel, make its blocks "
            f"smaller{'' if limit else ', or raise its vmem_limit_bytes'}; if not, try a newer "
            "libtpu. Freeing HBM will not help."
        )


def _kernel(space: str, wanted: int | None, can_raise: bool) -> str:
    if space == "smem":
        return "It holds a Pallas kernel's scalars: pass it smaller arrays of indices or masks."
    smaller = "make the Pallas kernel's blocks smaller. Freeing HBM will not help."
    if not can_raise:
        return f"To need less, {smaller}"
    above = f" above {printed_size(wanted)}" if wanted else ""
    return (
        f"The scoped limit is a setting: raise vmem_limit_bytes{above} in the kernel's "
        f"pltpu.CompilerParams, if the chip has that much VMEM. Or {smaller}"
    )


def run_time(figures: Figures, is_program: bool, framework: Framework) -> Iterator[str]:
    wanted, free = figures.get("wanted"), figures.get("free")
    amount = printed_size(wanted) if wanted else "the memory"
    what = "to load it, with its temporaries," if is_program else "for one array"
    had = "" if free is None else f" with {printed_size(free)} free"
    failure = (
        f"This is a run-time error: the program compiled, but {amount} {what} could not be "
        f"had{had}."
    )
    own = (
        "make the program need less, with a smaller batch or more devices"
        if is_program
        else "shard the array as it is made, or make it smaller"
    )
    reservable = figures.get("reservable")
    if reservable is not None and reservable != free:
        failure += f" Only {printed_size(reservable)} could be reserved for a program."
    is_empty = any(0.97 * usable <= (free or 0) <= usable for usable in USABLE_HBM.values())
    if wanted and (wanted > max(USABLE_HBM.values()) or (is_empty and wanted > (free or 0))):
        yield f"{failure} That looks like more than the whole device holds, so {own}."
        return
    yield f"{failure} Other arrays hold the rest of the memory. {framework.to_free}"
    if wanted and free and free > wanted:
        piece = figures.get("contiguous")
        largest = f", and the largest piece is {printed_size(piece)}" if piece is not None else ""
        yield f"More was free than was asked for, but it is fragmented{largest}."
    elif wanted and wanted > min(USABLE_HBM.values()) / 2:
        yield f"The request is itself a large part of a device, so it also helps to {own}."


def not_tpu(device: str, figures: Figures, framework: Framework) -> Iterator[str]:
    wanted, program = figures.get("wanted"), figures.get("used")
    had = f", with {printed_size(figures['free'])} free" if "free" in figures else ""
    asked = f" A request for {printed_size(wanted)} failed at run time{had}." if wanted else ""
    yield f"This error is from a {device}, whose arrays have no tiles or padding.{asked}"
    most = max(wanted or 0, program or 0)
    held = framework.to_free
    if device == "GPU" and framework is JAX:
        held += (
            " JAX takes 75% of a GPU by default, which XLA_PYTHON_CLIENT_MEM_FRACTION changes. "
            "Check with nvidia-smi that no other process or framework is on it."
        )
    if 0 < most < SMALL_PROGRAM_BYTES:
        what = f"A program of {printed_size(program)}" if program else "A request this small"
        yield f"{what} is not the cause: the memory is held elsewhere, by other arrays. {held}"
    elif most > max(USABLE_HBM.values()):
        yield (
            "That is more than most devices hold, so freeing other arrays is unlikely to be "
            "enough. Look for an array that is larger than you meant, and work on it in pieces."
        )
    elif most:
        yield (
            f"If the {device} has less than {printed_size(most)}, the program must shrink. If it "
            f"has much more, other arrays hold the memory. {held}"
        )


def pinned_host(figures: Figures) -> str:
    wanted = figures.get("wanted")
    asked = f" A request for {printed_size(wanted)} failed." if wanted else ""
    return (
        "What ran out is the host's pinned memory, through which arrays pass to and from a GPU, "
        f"and not the GPU's own.{asked} Check the host's free RAM and any limit that a container "
        "puts on it, and move or offload less at a time."
    )


def shared_memory(figures: Figures) -> str:
    words = {"wanted": "{} wanted", "limit": "a limit of {}"}
    sizes = ", ".join(
        said.format(printed_size(figures[k])) for k, said in words.items() if k in figures
    )
    return (
        "This is not an HBM problem. What ran out is a GPU kernel's shared memory, a small memory "
        f"on the chip: {sizes}. If the kernel is your own, in Pallas or Triton, make its blocks "
        "smaller or lower its num_stages. If not, try a newer XLA. Freeing HBM will not help."
    )


def optional_request(figures: Figures) -> str:
    return (
        f"The allocator warned that it could not give {printed_size(figures['wanted'])} to a "
        "caller that can do without it. That is no failure, but the program may run more slowly."
    )


def excess(figures: Figures) -> str:
    """What a warning about rematerialization calls for. A limit below zero is not in `figures`."""
    if not figures.get("limit"):
        return "A limit of zero or less means that the arguments and outputs leave no room."
    return (
        "That limit is a share of the device, so a small excess may still run. For a large one, "
        "use a smaller batch, checkpoints or more devices."
    )


def rematerialization(figures: Figures) -> str:
    before = figures.get("before")
    start = f"from {printed_size(before)} " if before else ""
    end = f"to {printed_size(figures['used'])} " if "used" in figures else ""
    aim = f" of {printed_size(figures['limit'])}" if "limit" in figures else ""
    return (
        f"XLA warned that recomputing values (rematerialization) took the program {start}{end}and "
        f"not down to its limit{aim}."
    )


def input_output(figures: Figures) -> str:
    sizes = listing([f"{figures[key]:,} bytes" for key in ("used", "limit") if key in figures])
    return (
        "XLA warned that the arguments and outputs alone are over its limit for the device "
        f"({sizes.replace(' and ', ', against ')}). Temporaries come on top, and checkpoints "
        "cannot help. Shard the arguments over more devices, donate those that the outputs "
        "replace, or pass and return less."
    )


def resharding(op: str, shape: Shape | None, shardings: tuple[str, ...], place: str) -> str:
    array = f", {shape.brief}, {printed_size(shape.unpadded_bytes)}" if shape else ""
    change = " from {} to {}".format(*shardings) if shardings else ""
    return (
        "XLA warned of an involuntary full rematerialization, which is about sharding and not "
        f"about checkpoints. To reshard {op or 'an array'}{array}{place}{change}, it gathers the "
        "whole array on every device and splits it again. That costs memory and traffic, and does "
        "not change results. Give the array the same sharding before and after that op, with a "
        "sharding constraint, or move one mesh axis at a time."
    )
