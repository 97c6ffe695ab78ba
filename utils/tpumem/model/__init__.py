"""Plain, immutable data that every other part of tpumem shares."""

# ruff: noqa: F401 (the other folders import these names from here)

from tpumem.model.device import DEVICES, Device, find_device
from tpumem.model.display import Displayable, Summary
from tpumem.model.errors import CompilerError, FormatError, TpumemError
from tpumem.model.formatting import (
    GiB,
    KiB,
    MiB,
    an,
    counted,
    duration,
    listing,
    printable,
    printed_size,
    size,
)
from tpumem.model.profile import HBM, Buffer, BufferKind, Op, Profile, Source, require_profile
from tpumem.model.shape import Shape
