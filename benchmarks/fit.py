"""`tpumem.fit` against the plain step and against a rewrite by hand, on ten steps.

Run as `python -m benchmarks.fit [NAME...]`, where a name is part of a row's, `headline` or
`search_time`. The budget is 1.15 times what the hand version needs. The exit status is 1 if `fit`
misses that, or takes over 1.10 times that version's estimated time or twice its traffic.
"""

import os
import sys

os.environ |= {"JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1"}

import equinox as eqx
import jax

import tpumem
from benchmarks.fit_steps import STEPS, fsdp_llama, hugging_face_gpt2, unrolled_transformer
from tpumem.model import GiB, duration, size

HEADINGS = (
    "Step", "Plain", "By hand", "`fit`", "Time by hand", "`fit`'s time", "`fit`'s traffic",
    "Compiles", "CPU, s", "What `fit` did",
)  # fmt: skip


def cpu_seconds() -> float:
    return sum(os.times()[:4])


def in_brief(plan: dict) -> str:
    done = {
        f"{plan['microbatches']} microbatches": plan["microbatches"] > 1,
        "chunks": plan["chunk_above"],
        "recomputation": plan["keep"] != "all",
        "nested scans": plan["nest"],
    }
    return ", ".join(name for name, is_done in done.items() if is_done)


def row(name: str) -> tuple[list[str], bool]:
    build = STEPS[name]
    device = "v5e-8" if build is fsdp_llama else "v5e-1"
    (step, make_arguments), (by_hand, _) = build(False, False), build(True, False)
    arguments = eqx.filter_eval_shape(make_arguments)
    hand = tpumem.profile(by_hand, *arguments, device=device)
    started = cpu_seconds()
    result = tpumem.fit(
        step, *arguments, budget=1.15 * hand.needed_bytes, device=device, cache=False
    )
    searching = cpu_seconds() - started
    ours, theirs = (
        tpumem.cost(tpumem.profile(result.fn, *arguments, device=device)),
        tpumem.cost(hand),
    )
    time = ours.seconds / theirs.seconds if ours.seconds else float("inf")
    traffic = ours.collective_bytes / theirs.collective_bytes if theirs.collective_bytes else None
    cells = [
        name,
        *(
            size(p.needed_bytes) if p.needed_bytes else "refused"
            for p in (result.before, hand, result.profile)
        ),
        duration(theirs.seconds),
        f"{time:.2f}×",
        "none" if traffic is None else f"{traffic:.2f}×",
        str(len(result.tried)),
        f"{searching:.0f}",
        in_brief(result.plan),
    ]
    return cells, result.fits and time <= 1.10 and (traffic or 0) <= 2


def headline() -> tuple[str, bool]:
    """An eighth of the memory, on a TPU where the plain step fits and so has cycles."""
    step, make_arguments = unrolled_transformer(False, False)
    params, state, tokens = eqx.filter_eval_shape(make_arguments)
    arguments = params, state, jax.ShapeDtypeStruct((16, 2049), tokens.dtype)
    plain = tpumem.profile(step, *arguments, device="v5p-8")
    result = tpumem.fit(step, *arguments, budget=plain.needed_bytes / 8, device="v5p-8")
    lean = tpumem.profile(result.fn, *arguments, device="v5p-8")
    cycles = tpumem.cost(lean).cycles / tpumem.cost(plain).cycles
    text = (
        f"The unrolled transformer at 16 × 2048 on a v5p: {size(plain.needed_bytes)} to "
        f"{size(lean.needed_bytes)} ({plain.needed_bytes / lean.needed_bytes:.1f}× less), "
        f"at {cycles:.2f}× the cycles, by {in_brief(result.plan)}."
    )
    return text, result.fits and cycles <= 1.05


def search_time() -> tuple[str, bool]:
    """All 12 layers of GPT-2, into a quarter of a v5e."""
    step, make_arguments = hugging_face_gpt2(False, False, layers=12)
    arguments, started = eqx.filter_eval_shape(make_arguments), cpu_seconds()
    result = tpumem.fit(step, *arguments, budget=4 * GiB, device="v5e-1", cache=False)
    seconds = cpu_seconds() - started
    text = (
        f"GPT-2 with 12 layers: {size(result.before.needed_bytes)} to "
        f"{size(result.profile.needed_bytes)} by {in_brief(result.plan)}, "
        f"in {len(result.tried)} compiles and {seconds:.0f} s of CPU."
    )
    return text, result.fits and seconds < 120


def is_wanted(name: str) -> bool:
    return any(wanted.lower() in name.lower() for wanted in sys.argv[1:] or [""])


if __name__ == "__main__":
    print(f"| {' | '.join(HEADINGS)} |\n|{'---|' * len(HEADINGS)}")
    missed = []
    for name in STEPS:
        if is_wanted(name):
            cells, is_met = row(name)
            print(f"| {' | '.join(cells)} |", flush=True)
            missed += [] if is_met else [name]
    for check in (headline, search_time):
        if is_wanted(check.__name__):
            text, is_met = check()
            print(f"\n{text}", flush=True)
            missed += [] if is_met else [check.__name__]
    sys.exit(f"Missed: {', '.join(missed)}" if missed else 0)
