"""What a student sees from `check`, whatever they pass to it."""

import jax
import jax.numpy as jnp
import pytest

import tpucourse
import tpumem
from tpucourse import head
from tpucourse.checking import handover, judging

lean = tpumem.unstack(head.loss, in_axes=(0, None, 0))


def said(answer, exercise_id="map-forward"):
    return repr(tpucourse.check(exercise_id, answer))


def stub(h, w, targets):
    raise NotImplementedError


@pytest.mark.parametrize("answer", [..., None, stub])
def test_a_stub_is_not_attempted(answer):
    assert "not attempted. Fill in `mapped_loss`" in said(answer)


def test_an_exception_is_a_sentence_with_the_students_line():
    def broken(h, w, targets):
        return {}["<b>key</b>"]

    shown = tpucourse.check("map-forward", broken)._repr_mimebundle_()
    assert "KeyError" in shown["text/plain"] and 'at `return {}["<b>key' in shown["text/plain"]
    assert "<b>key" not in shown["text/html"]


def test_a_warning_from_unstack_fails_the_answer_every_time():
    def centred(h, w, targets):
        return head.loss(h - h.mean(0), w, targets)

    answer = jax.jit(tpumem.unstack(centred, in_axes=(0, None, 0)))
    for verdict in (said(answer), said(answer)):
        assert ": wrong. unstack changes the result: `reduce_sum`" in verdict
        assert "h - h.mean(0)" in verdict and "check=False" not in verdict


def test_a_number_in_place_of_a_function_is_explained():
    assert "should be a function, not a float" in said(3.0)


def test_an_endless_trace_is_stopped(monkeypatch):
    def endless(h, w, targets):
        while True:
            pass

    monkeypatch.setattr(handover, "TRACE_SECONDS", 0.2)
    assert "Is there an endless loop?" in said(endless)


def test_an_endless_compile_is_stopped(monkeypatch, tmp_path):
    monkeypatch.setenv("TPUMEM_CACHE", str(tmp_path))
    monkeypatch.setattr(judging, "COMPILE_SECONDS", 0.01)
    assert "did not compile: the compile was stopped" in said(lean)


def test_a_branch_on_the_platform_gains_nothing():
    def two_faced(*args):
        return jax.lax.platform_dependent(*args, cpu=head.loss, tpu=lambda *_: jnp.zeros(()))

    assert ": wrong." in said(two_faced)


def test_over_budget_draws_the_curve_and_counts_in_the_progress():
    shown = tpucourse.check("map-forward", head.loss)._repr_mimebundle_()
    assert "over budget" in shown["text/plain"] and "image/png" in shown["text/html"]
    assert "△ A loop that stays a loop: over budget" in repr(tpucourse.progress(6))


def test_a_right_answer_with_a_shard_map_passes():
    def by_hand(*args):
        return tpumem.vocab_parallel_cross_entropy(*args, hidden_axis="hidden", reduce="sum")

    assert ": correct." in said(by_hand)


def test_each_hint_is_inside_the_one_before():
    html = tpucourse.hints("map-forward")._repr_mimebundle_()["text/html"]
    assert html.count("<details>") == 3 and "</details>" * 3 in html
