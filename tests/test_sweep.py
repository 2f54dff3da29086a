"""The benchmarks' random cases."""

from benchmarks.goal import distance
from benchmarks.sweep.cases import draw


def test_a_seed_gives_the_same_cases_and_they_cover_every_kind():
    cases = draw(0, 200)
    assert cases == draw(0, 200) != draw(1, 200)

    def seen(field):
        return {getattr(case.op, field) for case in cases if hasattr(case.op, field)}

    assert len({case.interface for case in cases}) == 9 and len(seen("mode")) == 6 and len(seen("out")) == 4
    assert len(seen("weight")) == 5 and seen("transposed") == {False, True} and seen("layout") == {"nz", "nd"}
    assert {size % 2 for size in seen("k")} == {size % 2 for size in seen("n")} == {0, 1}
    assert len(seen("kind")) == 5 and len(seen("epilogue")) == 4 and seen("activations") == {None, "int8"}
    assert all(64 <= size <= 32768 for case in cases for size in (case.op.k, getattr(case.op, "columns", case.op.n)))


def test_the_goal_is_half_the_peer_or_near_the_floor_and_never_behind_the_peer():
    assert distance(5, peer=10, floor=1) == distance(10, peer=12, floor=8.5) == distance(9, peer=9, floor=8.5) == 1
