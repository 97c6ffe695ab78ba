"""A profile as text for a terminal, and as JSON for a script."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from tpumem.cost.collectives import Collective
from tpumem.diagnosis.breakdown import break_down
from tpumem.diagnosis.evidence import Evidence, spelled, where
from tpumem.diagnosis.findings import Diagnosis, diagnosis_of
from tpumem.diagnosis.gate import Gate
from tpumem.diagnosis.lifetimes import Lifetime
from tpumem.diagnosis.module_paths import ModulePaths
from tpumem.formats import report_json
from tpumem.formats.loading import Module
from tpumem.model import Buffer, Profile, printable, size
from tpumem.views.table import Table

_BUFFERS, _COLLECTIVES = 10, 5  # rows shown
_LISTED = 40  # characters of groups written out


def heading(profile: Profile) -> str:
    device = f" for {profile.device.name}" if profile.device else ""
    return printable(f"{profile.module} ({profile.origin}){device}")


def listed_lifetimes(profile: Profile, at_peak: Sequence[Lifetime]) -> Sequence[Lifetime]:
    """What a table shows: the HBM at the peak, or else what an on-chip error lists."""
    return at_peak or [Lifetime(b, (b,), None, "waiting") for b in profile.peak_buffers]


def buffer_table(
    profile: Profile, lifetimes: Sequence[Lifetime], modules: ModulePaths | None = None
) -> Table:
    rows = [
        {
            "size": size(life.bytes),
            "padding": size(life.buffer.padding_bytes) if life.buffer.padding_bytes else "",
            "buffer": life.buffer.label,
            "shape": spelled(life.buffer.shape) if life.buffer.shape else "",
            "kind": "saved" if life.reason == "saved" else life.buffer.kind,
            "live": f"{life.start}-{life.end}" if profile.curve else "",
            "module": "/".join(modules.of(life)) if modules and life.is_temporary else "",
            "source": where(life.buffer),
        }
        for life in lifetimes
    ]
    return Table(rows, right=["size"])


def _collective_table(collectives: Sequence[Collective]) -> Table:
    def cut(groups: str) -> str:
        return groups if len(groups) <= _LISTED else groups[: _LISTED - 3] + "..."

    rows = [
        {
            "size": size(c.bytes),
            "times": str(c.executions),
            "collective": f"{c.op.name} ({c.old_name})",
            "cores": cut(c.listed or ""),
            "also written": c.iota or "",
            "mesh axis": ", ".join(c.mesh_axes),
            "source": where(c.op),
        }
        for c in collectives
    ]
    return Table(rows, right=["size"])


def report(profile: Profile, budget: int | None = None) -> str:
    """The diagnosis, the breakdown, the largest buffers and the collectives that move the most."""
    evidence = Evidence(profile, budget)
    found, parts = diagnosis_of(evidence), break_down(evidence)
    lines = [heading(profile), "", *found.sentences]
    if parts.roles.keys() - {"unplaced"}:
        lines += ["", str(parts)]
    if buffers := listed_lifetimes(profile, found.lifetimes):
        shown = buffers[:_BUFFERS]
        place = "at the peak" if profile.curve else "listed"
        lines += ["", f"Largest buffers {place} ({len(shown)} of {len(buffers)}):"]
        lines.append(buffer_table(profile, shown, evidence.module_paths).text(indent="  "))
    if found.collectives:
        most = sorted(found.collectives, key=lambda c: -c.total_bytes)[:_COLLECTIVES]
        lines += ["", f"Collectives that move the most ({len(most)} of {len(found.collectives)}):"]
        lines.append(_collective_table(most).text(indent="  "))
    return "\n".join(lines)


def module_list(modules: Sequence[Module]) -> str:
    """What `tpumem report --list` prints."""
    rows = [
        {
            "peak": "unknown" if m.peak_bytes is None else size(m.peak_bytes),
            "module": m.label,
            "run": m.run,
            "host": m.host,
        }
        for m in modules
    ]
    return Table(rows, right=["peak"]).text(indent="  ")


def modules_data(modules: Sequence[Module]) -> dict[str, Any]:
    return {"modules": [asdict(module) for module in modules]}


def report_data(
    profile: Profile, gate: Gate | None = None, budget: int | None = None
) -> dict[str, Any]:
    """What `tpumem report --json` prints."""
    evidence = Evidence(profile, budget)
    data: dict[str, Any] = {
        "module": profile.module,
        "peak_bytes": profile.peak_bytes,
        "capacity_bytes": profile.capacity_bytes,
        "fits": profile.fits,
        "buffers": [_buffer_data(buffer) for buffer in profile.peak_buffers],
        "diagnosis": _diagnosis_data(diagnosis_of(evidence)),
        "device": profile.device and profile.device.name,
        "platform": (profile.device and profile.device.platform) or None,
        "needed_bytes": profile.needed_bytes,
        "rematerialized_ops": len(profile.rematerialized),
        "breakdown": asdict(break_down(evidence)),
        "message_kind": profile.message_kind or None,
        "figures": dict(profile.figures),
        "version": report_json.VERSION,
    }
    if gate is not None:
        grew = [_buffer_data(buffer) for buffer in gate.grew]
        data["gate"] = {"passed": gate.passed, "sentences": gate.sentences, "grew": grew}
    return data


def _buffer_data(buffer: Buffer) -> dict[str, Any]:
    return {
        "name": buffer.name,
        "shape": buffer.shape and str(buffer.shape),
        "bytes": buffer.bytes,
        "unpadded_bytes": buffer.unpadded_bytes,
        "opcode": buffer.opcode,
        "source": buffer.source and str(buffer.source),
        "replica_groups": buffer.replica_groups,
        "kind": buffer.kind,
        "scope": buffer.scope,
    }


def _picked(value: Any, names: str, **more: Any) -> dict[str, Any]:
    return {name: getattr(value, name) for name in names.split()} | more


def _diagnosis_data(found: Diagnosis) -> dict[str, Any]:
    spike = found.spike
    heights = "start end bytes typical_bytes next_peak_bytes next_peak_position"
    traffic = "kind old_name groups iota mesh_axes bytes executions"
    advice = "kind advice estimated_peak_bytes estimated_saving_bytes caution"
    return {
        "sentences": found.sentences,
        "over_bytes": found.over_bytes,
        "composition": asdict(found.composition),
        "spike": spike and _picked(spike, heights, buffer=spike.buffer.name),
        "regions": [asdict(region) for region in found.regions],
        "towers": [
            _picked(t, "position start end bytes", buffers=[b.name for b in t.buffers[:_BUFFERS]])
            for t in found.towers
        ],
        "lifetimes": [
            _picked(
                life,
                "start end reason",
                buffer=life.buffer.name,
                chain=[buffer.name for buffer in life.chain],
                last_user=life.last_user and life.last_user.name,
            )
            for life in found.lifetimes[:_BUFFERS]
        ],
        "collectives": [_picked(c, traffic, op=c.op.name) for c in found.collectives],
        "remedies": [
            _picked(r, advice, buffers=[b.name for b in r.buffers]) for r in found.remedies
        ],
    }
