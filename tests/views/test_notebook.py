from tpucourse import recorded
from tpumem import Buffer, Op, Profile


def test_a_profile_shows_its_summary_picture_and_buffers():
    profile = recorded("gpt")
    bundle = profile._repr_mimebundle_()
    assert bundle["text/plain"] == repr(profile)
    html = bundle["text/html"]
    for part in ("The program fits", "There is a spike", "f32[32,2048,1,12608]{1,3,0,2"):
        assert part in html
    assert html.count("data:image/png;base64,") == 1
    assert len(html) < 35_000
    assert "color" not in html.partition("base64,")[0] + html.rpartition("alt=")[2]
    assert bundle == profile._repr_mimebundle_()


def test_text_from_a_profile_is_escaped():
    bad = "<script>alert(1)</script>"
    profile = Profile(bad, (Buffer(bad, None, 8, 8, Op(bad)),), notes=(bad,))
    html = profile._repr_mimebundle_()["text/html"]
    assert "<script" not in html
    assert html.count("&lt;script&gt;") == 3
