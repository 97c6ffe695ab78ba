"""`tpumem.viewer`, and the picture that stands in for a widget wherever widgets cannot run."""

import os
from numbers import Integral
from pathlib import Path
from typing import Any
from uuid import uuid4

import anywidget
import traitlets
from matplotlib.figure import Figure

from tpumem.diagnosis.comparison import compare
from tpumem.model import Buffer, Profile, TpumemError, printable, require_profile
from tpumem.model.display import Output, output
from tpumem.views import page
from tpumem.views.page import first_space, pack, write_page
from tpumem.views.palette import DARK_GREY
from tpumem.views.plots import plot

WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"

# JupyterLab prefers a widget to a picture even when the widget's kernel is gone, and then shows
# only a line of text. This rule, in the next output, draws the picture in place of that line.
_STAND_IN = """<style>
.jp-OutputArea-child:has(+ .jp-OutputArea-child #{mark}) > .jp-OutputArea-output:not(:has(*)) {{
  content: url(data:image/png;base64,{png}); flex: none; width: {width}px; max-width: 90%;
}}
</style><span id="{mark}"></span>"""

_STILL = "A still picture. Run the cell to use it."
_MANY_OPS = 10_000  # past this, matplotlib takes long enough to keep the reader waiting
_MOST_OPS_EXPLAINED = 50_000  # and past this, so do the diagnosis and the breakdown


class WidgetFallback:
    """A mixin for ipywidgets 7 and 8: the widget's display also holds `figure()` and its repr."""

    model_id: str
    observe: Any
    unobserve: Any
    _view_count: int | None
    _is_slow_to_draw = False

    def figure(self) -> Figure:
        """What the widget shows, as a `Picture`."""
        raise NotImplementedError

    def _repr_mimebundle_(self, **_: Any) -> Any:
        return self._with_picture().bundle()

    def _without_picture(self) -> Output:
        inherited = getattr(super(), "_repr_mimebundle_", lambda: None)()
        metadata = inherited[1] if isinstance(inherited, tuple) else {}  # anywidget's, for Colab
        view = {"version_major": 2, "version_minor": 0, "model_id": self.model_id}
        return Output(repr(self), data={WIDGET_VIEW: view}, metadata=metadata)

    def _with_picture(self) -> Output:
        figure = self.figure()
        figure.supxlabel(_STILL, x=0.995, ha="right", fontsize=7.5, color=DARK_GREY)
        widget, picture = self._without_picture(), output(figure)
        return Output(
            widget.text,
            data={**picture.data, **widget.data},
            metadata={**widget.metadata, **picture.metadata},
        )

    def _ipython_display_(self, **_: Any) -> None:
        self._view_count = self._view_count or 0  # asks the front end to count its views
        widget_id, rule_id = uuid4().hex, uuid4().hex
        if self._is_slow_to_draw:  # the widget goes first, and the picture joins it
            self._without_picture().show(widget_id)
        whole = self._with_picture()
        whole.show(widget_id, update=self._is_slow_to_draw)
        picture, width = whole.data["image/png"], whole.metadata["image/png"]["width"]
        rule = _STAND_IN.format(mark=f"tpumem-{self.model_id}", png=picture, width=width)
        Output("").show(rule_id)

        def fill(change: Any) -> None:
            # Only a browser gets here, so a notebook run in batch holds each picture once.
            self.unobserve(fill, "_view_count")
            Output("", rule).show(rule_id, update=True)

        self.observe(fill, "_view_count")


def viewer(profile: Profile, after: Profile | None = None) -> "Viewer":
    """An interactive picture of a profile, or of one before a change and one `after` it.

    Keep the result to read what the reader chose: `.selected`, `.position` and `.live`.
    """
    profiles = (profile,) if after is None else (profile, after)
    require_profile("viewer", *profiles)
    return Viewer(profiles)


class Viewer(WidgetFallback, anywidget.AnyWidget):
    """`selected` is the pinned Buffer, or None. It is a trait, so it can be observed."""

    _esm = page.viewer_script("widget.js")
    _css = page.viewer_style()
    _packed = traitlets.Unicode().tag(sync=True)
    _selection = traitlets.Dict().tag(sync=True)  # one trait, so that a click is one message
    selected = traitlets.Instance(Buffer, allow_none=True, read_only=True)

    def __init__(self, profiles: tuple[Profile, ...]) -> None:
        self.profiles = profiles
        n_ops = sum(len(profile.ops) for profile in profiles)
        self._is_slow_to_draw = n_ops > _MANY_OPS
        position = profiles[0].peak_position or 0
        start = {"side": 0, "position": position, "space": first_space(profiles), "pinned": None}
        super().__init__(_packed=pack(profiles, n_ops <= _MOST_OPS_EXPLAINED), _selection=start)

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
        if not isinstance(position, Integral):
            raise TpumemError(f"a position is a whole number, such as 0, and not {position!r}")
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
