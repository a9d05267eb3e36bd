"""The convolution's RDNA tiles. `python -m benchmarks.conv_assembly` compiles the whole matrix."""

import pytest

from rocm_boost.ops import conv_tiles
from tests.ops.test_tiles import compiling
from tests.rig.releases import OLDEST_TRITON


@pytest.mark.parametrize("product", [conv_tiles.HALF, conv_tiles.SPLIT, conv_tiles.FULL])
def test_a_trial_has_at_most_two_tiles_to_compile(product):
    rows = {conv_tiles.conv_tiles("RDNA 3", product, outputs, True) for outputs in range(1, 200)}
    assert all(1 <= len(set(row)) == len(row) <= 2 for row in rows)


@pytest.mark.slow
def test_first_tiles_have_clean_loops_and_a_tile_that_spills_is_reported():
    status, rows, too_deep = compiling("""
        import contextlib, json, sys
        from benchmarks import conv_assembly
        from rocm_boost.ops.conv_tiles import ConvTile

        cases = [
            ("gfx1100", "fp16", "pre-padded", "usual"),
            ("gfx1151", "bf16", "aligned", "usual"),
            ("gfx1151", "bf16", "channels-last-rgb", "wide"),
            ("gfx1151", "split", "strided", "large"),
            ("gfx1201", "split", "aligned", "usual"),
            ("gfx1201", "fp32", "odd", "usual"),
        ]
        rows = [[str(row), row.problems] for x in cases for row in conv_assembly.conv_rows(*x)]

        conv_assembly.shipped_tiles = lambda *_: [ConvTile(128, 32, 64, 4, 1)]
        sys.argv[1:] = "--arch gfx1151 --product bf16 --form aligned --size large".split()
        with contextlib.redirect_stdout(sys.stderr):
            status = conv_assembly.main()
        (too_deep,) = conv_assembly.conv_rows("gfx1151", "bf16", "aligned", "large")
        print(json.dumps([status, rows, too_deep.problems]))
    """)
    assert len(rows) == 6
    assert [line for line, problems in rows if problems] == []
    assert (status, too_deep) == (1, ["SPILLS IN THE LOOP"])


@pytest.mark.slow
def test_the_oldest_supported_triton_keeps_spills_out_of_the_loop_without_vector_loads():
    program = """
        import json, triton
        from benchmarks.conv_assembly import conv_rows

        (row,) = conv_rows("gfx1151", "bf16", "odd", "usual")
        print(json.dumps([triton.__version__, row.problems]))
    """
    assert compiling(program, triton=OLDEST_TRITON) == [OLDEST_TRITON, []]
