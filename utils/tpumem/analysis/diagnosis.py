"""`tpumem.diagnose`: why the peak is as high as it is, and what to try."""

from tpumem.analysis.collectives import Collective
from tpumem.analysis.composition import Composition, composition
from tpumem.analysis.evidence import Evidence
from tpumem.analysis.lifetimes import Lifetime
from tpumem.analysis.prose import Prose, require_profile
from tpumem.analysis.regions import Region
from tpumem.analysis.remedies import Remedy, remedies
from tpumem.analysis.sentences import findings
from tpumem.analysis.towers import Spike, Tower
from tpumem.analysis.words import printable
from tpumem.model import Profile
from tpumem.model.record import record


@record
class Diagnosis(Prose):
    """Findings as data, and as the `sentences` that printing it shows.

    Attributes:
        over_bytes: how far over capacity the program is; 0 if it fits, None if that is unknown.
        spike: None for a flat profile, and for a source with no curve.
        lifetimes: the buffers at the peak, largest first, each with why it is alive.
        towers: the peak and the next high points, highest first.
        remedies: what to try, the largest estimated saving first.
    """

    fits: bool | None
    over_bytes: int | None
    spike: Spike | None
    composition: Composition
    lifetimes: tuple[Lifetime, ...]
    towers: tuple[Tower, ...]
    regions: tuple[Region, ...]
    collectives: tuple[Collective, ...]
    remedies: tuple[Remedy, ...]
    sentences: tuple[str, ...]


def diagnose(profile: Profile) -> Diagnosis:
    """Explain a profile from any source. What the source lacks is said, and the rest is given."""
    require_profile("diagnose", profile)
    evidence = Evidence.of(profile)
    parts, changes = composition(profile, evidence.at_peak), remedies(evidence)
    said = [*findings(evidence, parts), *map(str, changes), *profile.notes]
    return Diagnosis(
        fits=profile.fits,
        over_bytes=evidence.over_bytes,
        spike=evidence.spike,
        composition=parts,
        lifetimes=tuple(evidence.at_peak),
        towers=evidence.towers,
        regions=evidence.regions,
        collectives=evidence.collectives,
        remedies=changes,
        sentences=tuple(printable(sentence) for sentence in said if sentence),
    )
