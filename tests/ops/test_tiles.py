"""The shipped tiles, and what they compile to for AMD GPUs.

These are representative cases; `python -m benchmarks.kernel_assembly` has the whole matrix.
"""

import pytest

from rocm_boost.hardware import architectures
from rocm_boost.ops import tiles
from rocm_boost.tuning import toolchain
from tests import rig
from tests.rig.releases import OLDEST_TRITON

TARGETS = [*sorted(set(architectures.FAMILIES.values())), "NVIDIA", ""]


def compiling(program, **hosts):
    """Run source text where Triton compiles, and parse the JSON that it prints."""
    variables = {"TRITON_INTERPRET": None}
    return rig.run(program, env=variables, hosts=hosts, card=None, timeout=600).json


@pytest.mark.parametrize(
    ("head_dim", "cover"),
    [
        (16, (16, 0)),
        (24, (32, 0)),
        (40, (32, 16)),
        (72, (64, 16)),
        (97, (128, 0)),
        (160, (128, 32)),
    ],
)
def test_split_head_dim(head_dim, cover):
    assert tiles.split_head_dim(head_dim) == cover


@pytest.mark.parametrize("target", TARGETS)
def test_every_target_has_a_few_distinct_candidates(target):
    rows = [tiles.gemm_tiles(target)] + [
        tiles.attention_tiles(target, dim, **{option: True})
        for dim in range(16, 257)
        for option in ("causal", "ragged", "fp16", "row_mask")
    ]
    assert all(1 <= len(set(row)) == len(row) <= 5 for row in rows)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("shipped", [tiles.prefill_tiles, tiles.decode_tiles])
def test_a_server_has_few_paged_tiles_to_compile_and_amd_has_one_stage(target, shipped):
    rows = {shipped(target, dim) for dim in range(16, 513)}
    assert all(1 <= len(set(row)) == len(row) <= 3 for row in rows)
    assert target == "NVIDIA" or {tile.stages for row in rows for tile in row} == {1}


def test_float16_takes_wider_steps_first():
    bf16, fp16 = (tiles.attention_tiles("RDNA 3", 128, fp16=flag) for flag in (False, True))
    assert set(bf16) < set(fp16)
    assert fp16[0].block_n > bf16[0].block_n


@pytest.mark.parametrize(
    ("arch", "tile", "widest"),
    [
        ("gfx1100", (128, 64, 8, 1, 6), 64),
        ("gfx1102", (128, 64, 8, 1, 6), None),
        ("gfx1151", (128, 64, 8, 1, 2), 64),
        ("gfx1151", (64, 32, 4, 2, 1), 64),
        ("gfx1201", (128, 32, 8, 1, 6), 128),
    ],
)
def test_aiters_tiles_are_offered_where_they_do_not_spill(arch, tile, widest):
    family = architectures.family(arch)
    dims = [dim for dim in range(16, 257) if tile in tiles.attention_tiles(family, dim, arch=arch)]
    assert max(dims, default=None) == widest


def test_tiles_import_neither_torch_nor_triton():
    program = """
        import json, sys
        import rocm_boost.ops.tiles
        print(json.dumps(sorted({"torch", "triton"} & set(sys.modules))))
    """
    assert rig.run(program).json == []


@pytest.mark.slow
def test_first_rdna_tiles_have_clean_loops_and_fewer_instructions_than_vllm():
    rows = compiling("""
        import json
        from benchmarks.kernel_assembly import attention_rows

        cases = {"gfx1100": [96], "gfx1150": [64], "gfx1151": [72, 128], "gfx1200": [128]}
        cases["gfx1201"] = [64, 80]
        rows = [list(attention_rows(arch, dim))[-1] for arch in cases for dim in cases[arch]]
        print(json.dumps([[str(row), row.share, row.problems] for row in rows]))
    """)
    assert [line for line, share, problems in rows if problems or not 0.1 < share <= 0.8] == []


@pytest.mark.slow
def test_masked_rdna_tiles_have_clean_loops():
    rows = compiling("""
        import json
        from benchmarks.kernel_assembly import attention_rows

        cases = [("gfx1151", "boolean-scores"), ("gfx1201", "additive-keys")]
        rows = [next(attention_rows(arch, 128, mask=mask)) for arch, mask in cases]
        print(json.dumps([[str(row), row.problems] for row in rows]))
    """)
    assert [line for line, problems in rows if problems] == []


@pytest.mark.slow
def test_paged_rdna_tiles_have_clean_loops():
    rows = compiling("""
        import json
        from benchmarks.kernel_assembly import paged_rows

        # The packed layout takes the most registers. At head dim 256, RDNA 3 needs strips.
        cases = [("gfx1151", 64), ("gfx1150", 128), ("gfx1151", 256), ("gfx1201", 128)]
        rows = [
            row
            for arch, dim in cases
            for decode in (False, True)
            for row in paged_rows(arch, dim, "packed", decode=decode)
        ]
        print(json.dumps([[str(row), row.problems] for row in rows]))
    """)
    assert len(rows) == 12
    assert [line for line, problems in rows if problems] == []


@pytest.mark.slow
def test_one_rdna_4_warp_decodes_a_packed_cache_without_staging_it_in_shared_memory():
    opcodes = compiling("""
        import json
        from benchmarks.kernel_assembly import paged_rows

        print(json.dumps(next(paged_rows("gfx1201", 128, "packed", decode=True)).figures.loop))
    """)
    assert any(opcode.startswith("v_wmma") for opcode in opcodes)
    assert [opcode for opcode in opcodes if opcode.startswith("ds_store")] == []


@pytest.mark.slow
def test_every_amd_tile_compiles_and_fits_shared_memory():
    rows = compiling("""
        import json
        from benchmarks.kernel_assembly import attention_rows, gemm_rows
        from rocm_boost.hardware.architectures import family
        from rocm_boost.ops.tiles import attention_tiles

        rows = []
        for arch in ("gfx1151", "gfx1201", "gfx942"):
            # Each tile once, at the widest head dim that it serves.
            widest = {
                tile: (dim, slice(index, index + 1))
                for dim in range(16, 257)
                for index, tile in enumerate(attention_tiles(family(arch), dim))
            }
            for dim, one in widest.values():
                rows += attention_rows(arch, dim, candidates=one, compare=False)
        for arch in ("gfx1151", "gfx942", "gfx1250"):
            rows += gemm_rows(arch, candidates=slice(None))
        rows += [*gemm_rows("gfx1201"), *gemm_rows("gfx950")]
        print(json.dumps([[str(row), row.problems] for row in rows]))
    """)
    assert len(rows) > 20
    assert [line for line, problems in rows if problems] == []


@pytest.mark.slow
def test_the_oldest_supported_triton_compiles_every_form_of_our_kernels():
    program = """
        import json, torch, triton
        from benchmarks.amd_compile import compile_for
        from benchmarks.kernel_assembly import gemm_rows
        from rocm_boost.hardware.architectures import family
        from rocm_boost.ops import attention, tiles

        def attend(arch, dim, dtype, causal, packed, mask=None):
            x = torch.empty((300, 2, dim) if packed else (1, 2, 300, dim), dtype=dtype)
            spans = (torch.zeros(2, dtype=torch.int32),) * 4 if packed else None
            tile = tiles.attention_tiles(family(arch), dim)[0]
            band = attention.band(causal, (None, None))
            launch = attention.plan(x, x, x, x, spans, 300, 0.1, *band, tile, family(arch), mask)
            return compile_for(arch, launch.kernel, *launch.args, **launch.options)

        figures = []
        for arch in ("gfx1151", "gfx1201", "gfx942"):
            figures.append(attend(arch, 72, torch.bfloat16, False, False))
            figures.append(attend(arch, 128, torch.float16, True, True))
            figures += [row.figures for row in gemm_rows(arch)]
        for mask in (torch.zeros(1, 300), torch.ones(300, 300, dtype=torch.bool)):
            figures.append(attend("gfx1201", 32, torch.bfloat16, False, False, mask))
        print(json.dumps([triton.__version__, [kernel.loop_matrix for kernel in figures]]))
    """
    version, matrix_instructions = compiling(program, triton=OLDEST_TRITON)
    assert version == "{}.{}.0".format(*toolchain.OLDEST)
    assert len(matrix_instructions) == 11
    assert all(matrix_instructions)


@pytest.mark.slow
def test_the_oldest_supported_triton_compiles_paged_attention():
    program = """
        import json, torch, triton
        from benchmarks.amd_compile import compile_for
        from benchmarks.paged_launches import paged_launches

        # Between them they take each of the kernel's branches that is settled as it compiles.
        unusual = {"dtype": torch.float16, "page": 24, "sinks": True, "softcap": 30.0}
        steps = [
            ("gfx1151", 64, "packed", {"queries": 300, "sequences": 2}),
            ("gfx1201", 72, "token-major", {"queries": 300, **unusual}),
            ("gfx1100", 320, "interleaved", {"queries": 1}),
        ]
        compiled = [
            [x.kernel.__name__, compile_for(arch, x.kernel, *x.args, **x.options).loop_matrix > 0]
            for arch, dim, layout, options in steps
            for x in paged_launches(arch, dim, layout, **options)
        ]
        print(json.dumps([triton.__version__, compiled]))
    """
    version, compiled = compiling(program, triton=OLDEST_TRITON)
    paged, merge = ["paged_kernel", True], ["merge_kernel", False]
    assert version == "{}.{}.0".format(*toolchain.OLDEST)
    assert compiled == [paged, paged, merge, paged, paged, merge]


@pytest.mark.slow
def test_batches_select_no_compiled_variant_of_paged_attention_on_amd():
    counts = compiling("""
        import collections, itertools, json
        from benchmarks.amd_compile import variant
        from benchmarks.paged_launches import LAYOUTS, paged_launches

        sizes = {
            "queries": (1, 2, 8, 16, 999),
            "sequences": (1, 3, 16, 256),
            "length": (1, 256, 1000, 131072),
            "window": (None, 1, 128),
            "cache_bytes": (2**31 + 2**20, 2**36),
        }
        found = {layout: collections.defaultdict(set) for layout in LAYOUTS}
        for layout, *values in itertools.product(LAYOUTS, *sizes.values()):
            for x in paged_launches("gfx1201", 64, layout, **dict(zip(sizes, values))):
                key = variant("gfx1201", x.kernel, *x.args, **x.options)
                found[layout][x.kernel.__name__].add(key)
        print(json.dumps([{name: len(keys) for name, keys in x.items()} for x in found.values()]))
    """)
    # One for prefill and one for decode, and a merge for up to 8, 32 and 128 splits.
    assert counts == [{"paged_kernel": 2, "merge_kernel": 3}] * 3


@pytest.mark.slow
def test_lengths_select_no_compiled_variant_on_amd():
    counts = compiling("""
        import json
        import torch
        from benchmarks.amd_compile import variant
        from rocm_boost.ops import attention, gemm, tiles

        def empty(*shape):
            return torch.empty(shape, dtype=torch.bfloat16)

        def dense(x, spans=None):
            band = attention.band(False, (x.numel() // 216, None))
            tile = tiles.attention_tiles("RDNA 4", 72)[0]
            return attention.plan(x, x, x, x, spans, x.numel() // 216, 0.1, *band, tile, "RDNA 4")

        def linear(m):
            tile = tiles.gemm_tiles("RDNA 4")[0]
            return gemm.plan(empty(m, 72), empty(40, 72), None, empty(m, 40), tile)

        starts = torch.zeros(2000, dtype=torch.int32)
        plans = [
            lambda n: dense(empty(1, 3, n, 72)),
            lambda n: dense(empty(1, n, 3, 72).transpose(1, 2)),
            lambda n: dense(empty(1, 3, 72, n).mT.contiguous()),
            lambda n: dense(empty(n, 3, 72), (starts[n : 2 * n],) * 4),
            linear,
        ]
        launches = [[plan(n) for n in (1, 2, 16, 17, 128, 999)] for plan in plans]
        variants = [{variant("gfx1201", x.kernel, *x.args) for x in row} for row in launches]
        print(json.dumps([len(row) for row in variants]))
    """)
    assert counts == [1] * 5
