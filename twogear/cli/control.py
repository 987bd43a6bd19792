"""Commands for the kill switch, policy, the catalog and keys."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from twogear.cli.options import AgentPath, AsJson, Tenant, client
from twogear.cli.terminal import say, say_json, say_table, tell
from twogear.engine.errors import Conflict, NotFound

if TYPE_CHECKING:
    from twogear.schemas.api import CatalogTool, Halt

app = typer.Typer()
policy = typer.Typer(help="Publish and list policy versions.", no_args_is_help=True)
catalog = typer.Typer(help="Review and accept changes to MCP tools.", no_args_is_help=True)
keys = typer.Typer(help="Create, list and revoke API keys.", no_args_is_help=True)
for name, group in (("policy", policy), ("catalog", catalog), ("keys", keys)):
    app.add_typer(group, name=name)

ToolName = Annotated[str | None, typer.Option(help="Only this tool.")]
System1 = Annotated[bool, typer.Option("--system1", help="Only System 1. Its decisions escalate.")]
KeyName = Annotated[str, typer.Argument(metavar="NAME")]


def _say_halts(halts: list["Halt"], as_json: bool) -> None:
    if as_json:
        say_json(halts)
        return
    rows = (
        (
            "System 1" if each.system1 else each.tool or "everything",
            each.tenant or "all",
            each.halted_by,
            f"{each.halted_at:%F %T}Z",
        )
        for each in halts
    )
    say_table(("HALTED", "TENANT", "BY", "SINCE"), rows, empty="Nothing is halted.")


@app.command()
def halt(
    tenant: Tenant = None,
    tool: ToolName = None,
    system1: System1 = False,
    agent: AgentPath = None,
    as_json: AsJson = False,
) -> None:
    """The kill switch: start no more calls. Jobs wait."""
    with client(agent) as twogear:
        _say_halts(twogear.halt(tenant=tenant, tool=tool, system1=system1), as_json)


@app.command()
def resume(
    tenant: Tenant = None,
    tool: ToolName = None,
    system1: System1 = False,
    by: Annotated[str | None, typer.Option(metavar="NAME", help="Lift this person's halt instead.")] = None,
    agent: AgentPath = None,
    as_json: AsJson = False,
) -> None:
    """Lift the halt that you set with the same options."""
    with client(agent) as twogear:
        standing = twogear.resume(tenant=tenant, tool=tool, system1=system1, by=by)
    _say_halts(standing, as_json)
    if standing:
        tell("These still stand. Each is lifted with its own options, and with --by NAME if it is not yours.")


@policy.command()
def apply(
    file: Annotated[
        Path | None, typer.Argument(metavar="[FILE]", help="By default, the agent's own policy.")
    ] = None,
    agent: AgentPath = None,
    as_json: AsJson = False,
) -> None:
    """Publish a policy. It binds running jobs at once, and no deploy loosens it."""
    with client(agent) as twogear:
        published = twogear.policy_apply(file)
    if as_json:
        say_json(published)
    else:
        say(f"Policy {published.version} is in force for {published.agent}.")


@policy.command()
def history(agent: AgentPath = None, as_json: AsJson = False) -> None:
    """List policy versions. The first is in force."""
    with client(agent) as twogear:
        versions = twogear.policy_history()
    if as_json:
        say_json(versions)
    else:
        rows = ((each.version, each.published_by, f"{each.published_at:%F %T}Z") for each in versions)
        say_table(("VERSION", "BY", "PUBLISHED"), rows, empty="No policy has been published.")


def _say_catalog(tools: list["CatalogTool"], as_json: bool) -> None:
    if as_json:
        say_json(tools)
        return
    rows = ((each.tool, "HELD" if each.held else "pinned", each.accepted_by) for each in tools)
    say_table(("TOOL", "STATE", "ACCEPTED BY"), rows, empty="This agent has no MCP tools.")
    for held in (each for each in tools if each.held):
        say(f"\n{held.tool} (`twogear catalog accept {held.tool} {held.version}` releases it)\n{held.diff}")


@catalog.command()
def show(agent: AgentPath = None, as_json: AsJson = False) -> None:
    """List MCP tools, with the difference for each that is held."""
    with client(agent) as twogear:
        _say_catalog(twogear.catalog_show(), as_json)


@catalog.command()
def accept(
    tool: Annotated[str, typer.Argument(metavar="TOOL")],
    version: Annotated[str, typer.Argument(metavar="VERSION", help="As `catalog show` gave it.")],
    key: Annotated[Path | None, typer.Option(help="Sign it with this Ed25519 private key (PEM).")] = None,
    agent: AgentPath = None,
    as_json: AsJson = False,
) -> None:
    """Pin the version of a tool that you have reviewed."""
    with client(agent) as twogear:
        offered = next((each for each in twogear.catalog_show() if each.tool == tool), None)
        if offered is None:
            raise NotFound(f"There is no MCP tool {tool!r}. `twogear catalog show` lists them.")
        if offered.version != version:
            raise Conflict(
                f"{tool} is not at version {version}. Review it again with `twogear catalog show`."
            )
        _say_catalog(twogear.catalog_accept(offered, key=key), as_json)


@keys.command()
def create(
    name: KeyName,
    tenant: Tenant = None,
    role: Annotated[
        list[str] | None, typer.Option(help="Repeatable. `admin` and `operator` are built in.")
    ] = None,
    scope: Annotated[str | None, typer.Option(help="Set the tenant's scope.")] = None,
    only: Annotated[
        Literal["read", "calls"] | None, typer.Option(help="The key can only read, or only make calls.")
    ] = None,
    agent: AgentPath = None,
    as_json: AsJson = False,
) -> None:
    """Create a key, and print it this once. NAME goes on record."""
    with client(agent) as twogear:
        key = twogear.keys_create(name, tenant=tenant, roles=role or [], scope=scope, only=only)
    if as_json:
        say_json({"api_key": key})
    else:
        say(key)


@keys.command()
def revoke(name: KeyName, tenant: Tenant = None, agent: AgentPath = None, as_json: AsJson = False) -> None:
    """Revoke a key at once."""
    with client(agent) as twogear:
        twogear.keys_revoke(name, tenant=tenant)
    if as_json:
        say_json({"revoked": name})
    else:
        say(f"The key {name} is revoked.")


@keys.command("list")
def list_keys(tenant: Tenant = None, agent: AgentPath = None, as_json: AsJson = False) -> None:
    """List a tenant's keys."""
    with client(agent) as twogear:
        found = twogear.keys_list(tenant=tenant)
    if as_json:
        say_json(found)
    else:
        rows = (
            (key.name, ", ".join(key.roles) or None, key.only, "revoked" if key.revoked_at else "live")
            for key in found
        )
        say_table(("NAME", "ROLES", "ONLY", "STATE"), rows, empty="No keys.")
