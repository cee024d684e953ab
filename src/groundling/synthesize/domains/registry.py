"""Resolving domain names. Built-in domains are imported by reference, as users' are, and only on demand."""

from pathlib import Path

from groundling.data.schema import truncate_repr
from groundling.errors import InputError, create_unknown_name_error
from groundling.runtime.user_imports import REFERENCE_PATTERN
from groundling.synthesize.programs.domain import Domain, import_domain

BUILT_IN_DOMAINS = ("strings", "re2", "logo", "scenes")


class UnresolvedDomainName(str):
    """The name of a user's domain in a loaded model. It is not imported until the user sets `domain`."""

    __slots__ = ()


def resolve_domain(domain: str | Domain) -> Domain:
    if isinstance(domain, Domain):
        return domain
    if not isinstance(domain, str):
        raise InputError(f"domain must be a groundling.Domain or a name, got {truncate_repr(domain, 40)}")
    if domain in BUILT_IN_DOMAINS:
        return import_domain(f"{__package__}.{domain}:DOMAIN", Path(__file__).parents[3])
    if isinstance(domain, UnresolvedDomainName):
        raise InputError(
            f"the model was trained with the domain {truncate_repr(str(domain))}, and loading runs no code; "
            "pass --domain again, or in Python set its `domain`"
        )
    if not REFERENCE_PATTERN.fullmatch(domain):
        raise create_unknown_name_error("domain", domain, [*BUILT_IN_DOMAINS, "module:name"])
    return import_domain(domain, Path.cwd())
