"""Registers how a Profile and a Summary show themselves in a notebook."""

import re
from html import escape

from tpumem.diagnosis.evidence import Evidence
from tpumem.diagnosis.findings import outline, verdict
from tpumem.model import Profile, Summary, printable
from tpumem.model.display import Output, output
from tpumem.views.report import buffer_table, heading, listed_lifetimes

_BUFFERS = 5


def _with_code(sentence: str) -> str:
    """As HTML, in which what stands in backticks is code."""
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(sentence))


@output.register
def _summary_output(summary: Summary) -> Output:
    items = "".join(f"<li>{_with_code(sentence)}</li>" for sentence in summary.sentences)
    return Output(repr(summary), f"<ul>{items}</ul>")


@output.register
def _profile_output(profile: Profile) -> Output:
    """The HTML sets no colour, so it follows the page's theme, and reads well with no styles."""
    from tpumem.views.plots import image_tag, plot

    evidence = Evidence(profile)
    summary = escape(printable(" ".join(filter(None, [verdict(profile), outline(evidence)]))))
    parts = [
        f"<p><b>{escape(heading(profile))}</b><br>{summary}</p>",
        image_tag(plot(profile), "Memory in use at each position in the program"),
        buffer_table(profile, listed_lifetimes(profile, evidence.reasoned)[:_BUFFERS]).html(),
        *(f"<p>{_with_code(printable(note))}</p>" for note in profile.notes),
    ]
    return Output(repr(profile), "".join(parts))
