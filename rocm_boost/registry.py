"""Joins the two lists, `hosts.HOSTS` and `patches.PATCHES`: which patch meets which site."""

from __future__ import annotations

from rocm_boost.dispatch.dispatcher import Dispatcher
from rocm_boost.dispatch.patch import Patch
from rocm_boost.dispatch.patch_at_site import PatchAtSite
from rocm_boost.dispatch.site import Site
from rocm_boost.hosts import HOSTS
from rocm_boost.patches import PATCHES

SITES = tuple(site for host in HOSTS for site in host.sites)
LIBRARIES = {host.name: host.tested for host in HOSTS if host.tested}
"""The hosts that stand on torch, each with its oldest and newest tested release."""


def sites_of(patch: Patch) -> list[Site]:
    """Every site of each kind of call that the patch implements, and those that it owns."""
    wanted = [patch, *(implementation.kind for implementation in patch.implementations)]
    return [site for each in wanted for site in SITES if site.serves is each]


def at_its_sites(patch: Patch) -> list[PatchAtSite]:
    """For a patch of calls. One that makes a load-time change or sets a variable has none."""
    return [
        PatchAtSite(patch, implementation, site)
        for implementation in patch.implementations
        for site in SITES
        if site.serves is implementation.kind
    ]


def is_batch_invariant() -> bool:
    return any(host.is_batch_invariant() for host in HOSTS)


def new_dispatchers() -> dict[str, Dispatcher]:
    """One for each site, by the site's name."""
    everyone = [each for patch in PATCHES for each in at_its_sites(patch)]
    return {
        site.name: Dispatcher(
            site, host, [each for each in everyone if each.site is site], is_batch_invariant
        )
        for host in HOSTS
        for site in host.sites
    }
