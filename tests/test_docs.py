"""Keeps the manual true to the code. A failure prints the text that belongs there."""

import json
import re
from importlib import metadata

import pytest

from rocm_boost import registry
from rocm_boost.dispatch.patch import Limit
from rocm_boost.hardware import architectures
from rocm_boost.hosts import HOSTS
from rocm_boost.patches import PATCHES
from rocm_boost.tuning import formats
from tests import rig
from tests.rig.installation import status_on

DOCS = rig.ROOT / "docs"
PAGES = [rig.ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
HOST_NAMES = {host.name: host.title for host in HOSTS}
OTHER_GATES = {
    "miopen": "RDNA 3+",
    **dict.fromkeys(
        ("worker-settings", "trial-pause", "memory-reserve", "graph-warm-up"), "every AMD card"
    ),
}


def read(page):
    return page.read_text(encoding="utf-8")


def row(patch):
    hosts = [HOST_NAMES[site.host] for site in registry.sites_of(patch)] or ["torch"]
    # Through `torch.sdpa` it reaches every host, so a new one changes no row.
    hosts = "any" if len(hosts) > 1 and "torch" in hosts else ", ".join(dict.fromkeys(hosts))
    gates = [patch.gate or (), *(each.gate for each in patch.implementations)]
    gate = architectures.describe(frozenset().union(*gates))
    gate = gate or OTHER_GATES.get(patch.name, "")
    return f"| [`{patch.name}`](#{patch.name}) | {patch.summary} | {hosts} | {gate} |"


def host_row(host):
    oldest, newest = registry.LIBRARIES[host]
    return f"| {HOST_NAMES[host]} | {' to '.join(dict.fromkeys((oldest, newest)))} |"


def reference(patch):
    lines = [f"Kill switch: `ROCM_BOOST_DISABLE={patch.name}`"]
    if patch.parameters:
        lines += ["", "| Parameter | Meaning | Values |", "|---|---|---|"]
    for p in patch.parameters:
        values = f"a limit, {p.default} by default" if isinstance(p, Limit) else p.allowed
        lines.append(f"| `{p.name}` | {p.meaning} | {values} |")
    return "\n".join(lines)


def test_the_table_lists_exactly_the_registered_patches():
    listed = re.findall(r"^\| \[`.*", read(DOCS / "patches.md"), re.MULTILINE)
    expected = [row(patch) for patch in PATCHES]
    assert sorted(listed) == sorted(expected), "the table should be:\n" + "\n".join(expected)


@pytest.mark.parametrize("patch", PATCHES, ids=lambda patch: patch.name)
def test_each_patch_has_a_section(patch):
    text = read(DOCS / "patches.md")
    section = text.partition(f"\n## {patch.name}\n")[2].partition("\n## ")[0].strip()
    wanted = f"## {patch.name}\n\nWhat it does.\n\nSource: ...\n\n{reference(patch)}"
    assert section.endswith(reference(patch)), f"the section should be:\n{wanted}"
    assert "\nSource: " in section
    unnamed = [site.name for site in registry.sites_of(patch) if f"`{site.name}`" not in text]
    assert not unnamed, f"patches.md should name the sites {', '.join(unnamed)}"


def test_each_kind_of_call_has_a_row():
    kinds = {each.kind.__name__ for patch in PATCHES for each in patch.implementations}
    unnamed = [kind for kind in kinds if f"`{kind}`" not in read(DOCS / "architecture.md")]
    assert not unnamed, f"architecture.md should list {', '.join(unnamed)} under Kinds of call"


@pytest.mark.parametrize("host", registry.LIBRARIES)
def test_the_documented_range_is_the_one_that_ci_runs(host):
    in_ci = rig.RELEASES.get(host, [metadata.version(host)])
    assert registry.LIBRARIES[host] == (in_ci[0], in_ci[-1])
    assert host_row(host) in read(DOCS / "patches.md"), f"the row should be:\n{host_row(host)}"


def card_table():
    """The manual's states, by card and patch."""
    section = read(DOCS / "patches.md").partition("## Which card gets what")[2]
    table = section.split("\n\n")[2].splitlines()
    rows = [[cell.strip(" *") or "off" for cell in line.split("|")[1:-1]] for line in table[2:]]
    cards = re.findall(r"gfx\w+", table[0])
    return {card: {r[0].split("`")[1]: r[i] for r in rows} for i, card in enumerate(cards, 1)}


@pytest.mark.parametrize("card", card_table())
def test_the_manual_says_of_each_card_what_status_says(installation, card):
    installation.bundle_aotriton("0.13.0")
    installation.driver_lists(card)
    report = status_on(card, started=False)
    states = {entry["name"]: entry["state"] for entry in report["patches"]}
    assert card_table()[card] == states, "each patch has a row in that table; `off` is a blank cell"


def test_the_example_store_is_valid():
    (example,) = re.findall(r"```json\n(.*?)```", read(DOCS / "store.md"), re.DOTALL)
    assert json.loads(formats.dumps(formats.loads(example.encode()))) == json.loads(example)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", read(target), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
            assert anchor in slugs, f"{path}#{anchor}"
