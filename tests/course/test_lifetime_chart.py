import pytest

from tpucourse.notebook.displays import lifetime_chart
from tpumem.model import Buffer, Op, Profile, TpumemError


def temporary(name, n_bytes, start, end, storage):
    return Buffer(name, None, n_bytes, n_bytes, Op(name), start, end, storage=storage)


def test_a_bar_covers_a_lifetime_and_work_in_place_extends_it():
    buffers = (
        temporary("made", 640, 0, 0, storage=1),
        temporary("overwritten", 640, 1, 2, storage=1),
        temporary("later", 320, 3, 3, storage=2),
        temporary("crumb", 1, 0, 3, storage=3),
    )
    axes = lifetime_chart(Profile("m", buffers, curve=(641, 641, 641, 321))).axes[0]
    at_peak, later = axes.patches
    assert [(bar.get_x(), bar.get_width()) for bar in axes.patches] == [(-0.5, 3), (2.5, 1)]
    assert at_peak.get_facecolor() != later.get_facecolor()


def test_a_profile_with_no_temporaries_is_refused():
    with pytest.raises(TpumemError, match="no temporaries"):
        lifetime_chart(Profile("m", curve=(1,)))
