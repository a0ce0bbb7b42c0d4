"""A kernel that starts early touches nothing but weights before it waits."""

import textwrap

from shunter.compile import early_launch


def test_only_loads_of_weights_at_fixed_places_move_ahead_of_the_wait():
    source = """
        def kernel(x, gain, table, shift, out):
            i = tl.program_id(0)
            j = i
            a = tl.load(x + i)
            b = tl.load(gain + i)
            c = tl.load(table + a)
            j += 1
            d = tl.load(shift + j)
            tl.store(out + i, b * c + d)
    """
    rewritten = early_launch.rewrite(
        textwrap.dedent(source), {"gain", "table", "shift"}, {"x", "out"}
    )
    assert [line.strip() for line in rewritten.splitlines()[1:]] == [
        "tl.extra.cuda.gdc_launch_dependents()",
        "i = tl.program_id(0)",
        "j = i",
        "b = tl.load(gain + i)",
        "tl.extra.cuda.gdc_wait()",
        "a = tl.load(x + i)",
        "c = tl.load(table + a)",
        "j += 1",
        "d = tl.load(shift + j)",
        "tl.store(out + i, b * c + d)",
    ]
