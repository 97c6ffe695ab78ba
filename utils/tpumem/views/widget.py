"""`tpumem.viewer`: the memory viewer in a notebook."""

import os
from pathlib import Path

import anywidget
import traitlets
from matplotlib.figure import Figure

from tpumem.analysis.comparison import compare
from tpumem.analysis.prose import require_profile
from tpumem.analysis.words import printable
from tpumem.model import Buffer, Profile, TpumemError
from tpumem.views import assets
from tpumem.views.page import write_page
from tpumem.views.payload import first_space, pack
from tpumem.views.plots import plot
from tpumem.views.still import WithStill

_MANY_OPS = 10_000  # past this, matplotlib takes long enough to keep the reader waiting


def viewer(profile: Profile, after: Profile | None = None) -> "Viewer":
    """An interactive picture of a profile, or of one before a change and one `after` it.

    Keep the result to read what the reader chose: `.selected`, `.position` and `.live`.
    """
    profiles = (profile,) if after is None else (profile, after)
    for each in profiles:
        require_profile("viewer", each)
    return Viewer(profiles)


class Viewer(WithStill, anywidget.AnyWidget):
    """`selected` is the pinned Buffer, or None. It is a trait, so it can be observed."""

    _esm = assets.script("widget.js")
    _css = assets.style()
    _packed = traitlets.Unicode().tag(sync=True)
    _selection = traitlets.Dict().tag(sync=True)  # one trait, so that a click is one message
    selected = traitlets.Instance(Buffer, allow_none=True, read_only=True)

    def __init__(self, profiles: tuple[Profile, ...]) -> None:
        self.profiles = profiles
        self._is_slow_to_draw = sum(len(profile.ops) for profile in profiles) > _MANY_OPS
        position = profiles[0].peak_position or 0
        start = {"side": 0, "position": position, "space": first_space(profiles), "pinned": None}
        super().__init__(_packed=pack(profiles), _selection=start)

    @property
    def profile(self) -> Profile:
        """The profile that `position` is in: of two, the one last clicked."""
        return self.profiles[self._selection["side"]]

    @property
    def position(self) -> int | None:
        """Where the cursor is in program order. None for a profile with no curve."""
        return self._selection["position"] if self.profile.curve else None

    @position.setter
    def position(self, position: int) -> None:
        self.profile.live_at(position)  # refuses a position that the profile lacks
        self._selection = self._selection | {"position": int(position)}

    @property
    def live(self) -> list[Buffer]:
        """The buffers that the table lists, largest first, whatever is typed in its search."""
        return self.profile.live_at(self.position, self._selection["space"])

    def select(self, buffer: Buffer | str | None) -> None:
        """Pin a buffer, given itself or its name, and move to where it is live. None unpins."""
        if buffer is None:
            self._selection = self._selection | {"pinned": None}
            return
        side, index = self._find(buffer)
        found, curve = self.profiles[side].buffers[index], self.profiles[side].curve
        life = range(found.start, found.end + 1)
        position = self._selection["position"]
        if side != self._selection["side"] or position not in life:
            position = max(life, key=curve.__getitem__) if curve else 0
        place = {"side": side, "position": position, "space": found.memory_space}
        self._selection = place | {"pinned": [side, index]}

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write this viewer as one HTML file that works offline."""
        first, *rest = self.profiles
        return write_page(first, path, after=rest[0] if rest else None)

    def figure(self) -> Figure:
        return plot(compare(*self.profiles) if len(self.profiles) == 2 else self.profiles[0])

    def _find(self, wanted: Buffer | str) -> tuple[int, int]:
        # Names repeat between two compiles, so the profile on show is searched first.
        for side in sorted(range(len(self.profiles)), key=lambda s: s != self._selection["side"]):
            for index, buffer in enumerate(self.profiles[side].buffers):
                if wanted in (buffer.name, buffer.label, buffer):
                    return side, index
        raise TpumemError(f"this viewer has no buffer {wanted!r}; take one from its .live")

    @traitlets.observe("_selection")
    def _follow(self, change: traitlets.Bunch) -> None:
        pinned = self._selection["pinned"]
        self.set_trait("selected", pinned and self.profiles[pinned[0]].buffers[pinned[1]])

    def __repr__(self) -> str:
        return printable(f"Memory viewer of {' and '.join(map(repr, self.profiles))}")
