import dataclasses
import pickle

import pytest

from tpumem.model import Op, Shape, Source
from tpumem.model.record import record


@pytest.mark.parametrize("define", [record, dataclasses.dataclass(frozen=True)])
def test_a_record_behaves_as_a_frozen_dataclass(define):
    pair, other = (
        define(type(name, (), {"__annotations__": {"a": int, "b": str}, "b": "x"}))
        for name in ("Pair", "Other")
    )
    one = pair(1)
    assert one == pair(a=1, b="x")
    assert all(one != unlike for unlike in (pair(2), pair(1, "y"), other(1), (1, "x"), None))
    assert hash(one) == hash((1, "x"))
    assert repr(one) == "Pair(a=1, b='x')"
    assert dataclasses.asdict(dataclasses.replace(one, a=2)) == {"a": 2, "b": "x"}
    with pytest.raises(dataclasses.FrozenInstanceError):
        one.a = 2


def test_a_record_keeps_a_repr_of_its_own_and_survives_pickling():
    op = Op("dot.1", shape=Shape("f32", (2, 3)), stack=(Source("a.py", 1),))
    assert "shape=f32[2,3]," in repr(op)
    assert pickle.loads(pickle.dumps(op)) == op
