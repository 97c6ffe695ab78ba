import json

import tpumem
from tpucourse import recorded
from tpumem import Buffer, Op, Profile, Shape
from tpumem.model import Source
from tpumem.views.report import report, report_data


def test_the_report_holds_the_diagnosis_the_breakdown_and_two_tables():
    profile = recorded("gpt")
    heading, sentences, parts, buffers, traffic = report(profile).split("\n\n")
    assert heading.startswith("jit_train_step") and heading.endswith("for v3-8")
    assert sentences == str(tpumem.diagnose(profile))
    assert parts == str(tpumem.breakdown(profile))
    assert "f32[32,2048,1,12608]{1,3,0,2:T(8,128)}" in buffers.splitlines()[2]
    for part in ("3.08 GiB", "CrossReplicaSum", "{{0,4},{1,5}", "[4,2]<=[2,4]T(1,0)", "hidden"):
        assert part in traffic.splitlines()[2]


def test_the_data_lists_every_buffer_at_the_peak():
    profile = recorded("gpt")
    data = json.loads(json.dumps(report_data(profile)))
    assert sum(buffer["bytes"] for buffer in data["buffers"]) == data["peak_bytes"]
    top = data["buffers"][0]
    keys = "name shape bytes unpadded_bytes opcode source replica_groups kind scope"
    assert " ".join(top) == keys
    assert top["replica_groups"] == [[0, 4], [1, 5], [2, 6], [3, 7]]
    assert data["diagnosis"]["spike"]["buffer"] == top["name"]
    assert data["diagnosis"]["remedies"][0]["kind"] == "unstack"


def test_control_characters_are_spelled_out():
    bad = "a\x1b]0;title\x07\r\x9b\u202e"
    op = Op(bad, stack=(Source(bad, 1, text=bad),), collective=bad)
    profile = Profile(bad, (Buffer(bad, Shape(bad, (2, 2)), 16, 16, op),), notes=(bad,))
    assert all(line.isprintable() for line in report(profile).split("\n"))
    assert "a\\x1b]0;title" in report(profile)


def test_buffers_on_chip_are_listed_but_get_no_remedy():
    shape = Shape("f32", (64, 1024, 1024))
    buffer = Buffer("scratch", shape, shape.bytes, shape.bytes, Op("scratch"), memory_space=1)
    text = report(Profile("m", (buffer,), out_of_memory=True))
    assert "256.0 MiB  scratch" in text
    assert "Try" not in text
