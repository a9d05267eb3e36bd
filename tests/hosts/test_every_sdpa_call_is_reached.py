"""Every use of SDPA in the installed hosts is reached, or is listed here with a reason."""

import ast
import functools
import importlib
import re

import pytest
import torch

from rocm_boost import installed
from tests.rig.boost import boosted

pytestmark = pytest.mark.slow

NAMES = re.compile(
    r"scaled_dot_product_\w*attention|multi_head_attention_forward|MultiheadAttention"
)
DISPATCH = r"diffusers\.models\.attention_dispatch:"
UNREACHED = {
    rf"{DISPATCH}_native_attention(_forward_op|_backward_op)?": "routed from outside, as a whole",
    rf"{DISPATCH}_(native_)?(cudnn|efficient|flash|math)_attention\w*": "a backend the user chose",
    r"diffusers\.hooks\.layer_skip:.*": "it compares with torch's own SDPA, and must go on to",
    r"diffusers\.models\.controlnets\.controlnet_union:.*": "inside torch; 6 tokens, heads of 40",
    r"diffusers\.models\.embeddings:HunyuanDiTAttentionPool": "inside torch; 1 query, heads of 128",
}


def is_getattr(node):
    return isinstance(node, ast.Call) and getattr(node.func, "id", None) == "getattr"


def uses(source):
    """(the top-level definition, the expression) for each mention of torch's attention."""
    for definition in ast.parse(source).body:
        where = getattr(definition, "name", "")
        for node in ast.walk(definition):
            if isinstance(node, ast.Attribute) and NAMES.search(node.attr):
                yield where, ast.unparse(node)
            elif isinstance(node, ast.alias) and NAMES.search(node.name):
                yield where, node.asname or node.name
            elif is_getattr(node) and NAMES.search(ast.unparse(node.args[1])):
                yield where, ast.unparse(node)


def is_reached(module, expression):
    try:
        found = functools.reduce(getattr, expression.split("."), importlib.import_module(module))
    except AttributeError:
        return False
    return getattr(found, "__module__", "").startswith("rocm_boost.")


def scan(package, pattern):
    root = installed.folder(package)
    for path in sorted(root.glob(pattern)):
        source = path.read_text(encoding="utf-8")
        if NAMES.search(source):
            module = ".".join((package, *path.relative_to(root).with_suffix("").parts))
            yield from ((module, where, expression) for where, expression in set(uses(source)))


def missed(found):
    for module, _, _ in found:
        importlib.import_module(module)
    with boosted(arch="gfx1151") as boost:
        places = {
            f"{module}:{where}" for module, where, use in found if not is_reached(module, use)
        }
    assert boost.warnings == []
    return sorted(p for p in places if not any(re.fullmatch(listed, p) for listed in UNREACHED))


def test_diffusers():
    found = list(scan("diffusers", "**/*.py"))
    assert len(found) > 50
    assert missed(found) == []


def test_transformers_models_that_call_sdpa_themselves():
    found = [use for use in scan("transformers", "models/*/modeling_*.py") if "scaled" in use[2]]
    found = [use for use in found if "modeling_tf_" not in use[0]]  # Transformers 4 has TensorFlow.
    assert found
    assert missed(found) == []


@pytest.mark.parametrize(
    "source",
    [
        "from torch.nn.functional import scaled_dot_product_attention as attend",
        "def f(q): return functional.scaled_dot_product_attention(q, q, q)",
        "attend = torch.ops.aten._scaled_dot_product_flash_attention",
        "attend = getattr(F, 'scaled_dot_product_attention')",
        "layer = nn.MultiheadAttention(8, 2)",
    ],
)
def test_the_scan_sees_other_spellings(source):
    ((_, expression),) = uses(source)
    assert not is_reached(torch.nn.modules.activation.__name__, expression)
