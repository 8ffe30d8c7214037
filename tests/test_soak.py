from tests import soak


def test_a_short_soak(base, tmp_path):
    statuses, _ = soak.run(base, tmp_path, seconds=15)
    assert statuses["load", 200] > 0
