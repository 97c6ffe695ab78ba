"""What the peak is made of."""

from collections import Counter
from collections.abc import Sequence

from tpumem.analysis.lifetimes import Lifetime
from tpumem.model import Profile
from tpumem.model.record import record

_WORDS = {
    "arguments": "arguments",
    "outputs": "outputs",
    "constants": "constants",
    "saved_activations": "activations saved for the backward pass",
    "temporaries": "temporaries",
    "padding": "padding",
    "unlisted": "buffers that the source does not list",
}


@record
class Composition:
    """Bytes at the peak. The parts add up to it, and `fragmentation` comes on top.

    Padding is counted apart from the buffers that it pads. A donated argument counts once.
    """

    arguments: int = 0
    outputs: int = 0
    constants: int = 0
    saved_activations: int = 0
    temporaries: int = 0
    padding: int = 0
    unlisted: int = 0
    fragmentation: int = 0

    @property
    def parts(self) -> dict[str, int]:
        """The parts that are not empty, in words, largest first."""
        words = _WORDS | ({"temporaries": "other temporaries"} if self.saved_activations else {})
        sizes = {said: getattr(self, name) for name, said in words.items() if getattr(self, name)}
        return dict(sorted(sizes.items(), key=lambda part: -part[1]))


def composition(profile: Profile, at_peak: Sequence[Lifetime]) -> Composition:
    held: Counter[str] = Counter()
    for lifetime in at_peak:
        held[lifetime.reason] += lifetime.buffer.unpadded_bytes
    listed = sum(lifetime.bytes for lifetime in at_peak)
    return Composition(
        arguments=held["argument"],
        outputs=held["output"],
        constants=held["constant"],
        saved_activations=held["saved"],
        temporaries=held["loop"] + held["waiting"],
        padding=listed - held.total(),
        unlisted=max(0, (profile.peak_bytes or 0) - listed),
        fragmentation=profile.fragmentation_bytes or 0,
    )
