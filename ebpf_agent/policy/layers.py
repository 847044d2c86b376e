"""From profiles as they are written to layers of rules, and the layers that bind each profile."""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from ebpf_agent.abi import MAX_LAYERS, Action, Callers, Op, RuleFlag
from ebpf_agent.policy import addresses, protection, schema
from ebpf_agent.policy.document import Document
from ebpf_agent.policy.fields import suggest
from ebpf_agent.policy.model import Layer, Profile, Rule, RuleInfo

_HUMAN = "human"
_DEFAULT_OPS = {
    "exec": (Op.EXEC,),
    "file": (Op.READ, Op.WRITE),
    "connect": (Op.CONNECT,),
    "listen": (Op.LISTEN, Op.UNIX_LISTEN),
    "socket": (Op.UNIX_CONNECT,),
}
_RECORDED_WITH = {
    Op.CONNECT: (Op.UNIX_CONNECT, Op.LISTEN, Op.UNIX_LISTEN),
    Op.LISTEN: (Op.UNIX_LISTEN,),
}


def layer(name: str, source: schema.PolicyFile, document: Document) -> Layer:
    """Return the rules and defaults that a profile itself states."""
    profile, rules = source.profiles[name], []
    lines: dict[str, int] = {}
    marks = {rule.mark for each in source.profiles.values() for rule in each.rules if rule.mark}
    for index, rule in enumerate(profile.rules):
        where = "profiles", name, "rules", index
        if rule.id in lines:
            raise document.error(f"the rule on line {lines[rule.id]} has the same id", *where)
        if rule.decider and rule.decider not in (*source.deciders, _HUMAN):
            hint = suggest(rule.decider, [*source.deciders, _HUMAN])
            raise document.error(f"unknown decider {rule.decider!r}; {hint}", *where, "decider")
        for mark in set(rule.when_marked) - marks:
            cause = f"no rule sets the mark {mark!r}; {suggest(mark, sorted(marks))}"
            raise document.error(cause, *where, "when_marked")
        line = lines[rule.id] = document.line(*where)
        info = RuleInfo(
            rule.id,
            name,
            rule.action,
            rule.reason,
            document.file,
            line,
            rule.decider or _usual_decider(rule.action),
            rule.on_deny,
            rule.mark,
        )
        rules.append(_rule(rule, info, profile))
    return Layer(tuple(rules), tuple(_defaults(name, profile, document)))


def _usual_decider(action: Action) -> str | None:
    return _HUMAN if action is Action.ASK else None


def spare_own_servers(stated: Layer) -> Layer:
    """Built-in socket rules are against handing work outside, which an agent's own server isn't."""
    rules = (
        replace(rule, flags=RuleFlag.SPARES_OWN) if Op.UNIX_CONNECT in rule.ops else rule
        for rule in stated.rules
    )
    return replace(stated, rules=tuple(rules))


def _rule(rule: schema.Rule, info: RuleInfo, profile: schema.Profile) -> Rule:
    programs = rule.by_program or rule.except_program
    callers = Callers.LISTED if rule.by_program else Callers.UNLISTED if programs else Callers.ALL
    common = Rule(info, (), callers=callers, programs=programs, when_marked=rule.when_marked)
    if rule.exec:
        return replace(common, ops=(Op.EXEC,), paths=rule.exec.program, args=rule.exec.args)
    if rule.file:
        return replace(common, ops=rule.file.access, paths=rule.file.path)
    peer = rule.connect or rule.listen
    assert peer
    if peer.socket:
        return replace(
            common,
            ops=(Op.UNIX_CONNECT if rule.connect else Op.UNIX_LISTEN,),
            paths=tuple(socket for socket in peer.socket if not isinstance(socket, str)),
            abstract_names=tuple(socket for socket in peer.socket if isinstance(socket, str)),
        )
    if rule.connect:
        networks = tuple(map(addresses.destination, peer.address))
        # A rule that opens a port to every peer is of no use unless their names resolve.
        by_name = peer.host or not (networks or common.refuses)
        ops = (Op.CONNECT, Op.LOOKUP) if by_name else (Op.CONNECT,)
        return replace(common, ops=ops, networks=networks, hosts=peer.host, ports=peer.port)
    wildcards = addresses.wildcards(peer.address) if _covers_wildcards(rule, profile) else ()
    return replace(common, ops=(Op.LISTEN,), networks=(*peer.address, *wildcards), ports=peer.port)


def _covers_wildcards(rule: schema.Rule, profile: schema.Profile) -> bool:
    """Flagging a listener on loopback must not let through one on every address."""
    if rule.action is Action.ALLOW or rule.action >= Action.DENY:
        return rule.action is not Action.ALLOW
    actions = [other.action for other in profile.rules if other.listen and not other.listen.socket]
    return max(*actions, profile.default.listen) < Action.DENY


def _defaults(name: str, profile: schema.Profile, document: Document) -> Iterator[Rule]:
    for key, ops in _DEFAULT_OPS.items():
        if (action := getattr(profile.default, key)) is not Action.ALLOW:
            line = document.line("profiles", name, "default", key)
            reason = f"No rule of the profile {name} allows this."
            info = RuleInfo(
                f"default.{key}", name, action, reason, document.file, line, _usual_decider(action)
            )
            judges_lookups = Op.CONNECT in ops and action >= Action.ASK
            yield Rule(info, (*ops, Op.LOOKUP) if judges_lookups else ops)


class Flattener:
    """Resolves `extends`, `without` and `record`."""

    def __init__(
        self,
        written: Mapping[str, tuple[schema.Profile, Document]],
        layers: Mapping[str, Layer],
        *,
        has_proxies: bool,
    ) -> None:
        self._written = written
        self._layers = layers
        self._has_proxies = has_proxies
        self._ids = {
            name: frozenset(rule.info.id for rule in layer.rules) for name, layer in layers.items()
        }
        self._done: dict[str, Profile] = {}

    def profile(self, name: str) -> Profile:
        flat = self._flatten(name, ())
        watches = any(self._needs_names(self._layers[key], ids) for key, ids in flat.layers.items())
        guards = self._ids[protection.NAME].difference(() if watches else protection.NAME_GUARDS)
        return replace(flat, layers={**flat.layers, protection.NAME: guards}, watches_hosts=watches)

    def _needs_names(self, stated: Layer, held: frozenset[str]) -> bool:
        rules = [rule for rule in stated.rules if rule.info.id in held]
        if any(rule.hosts for rule in rules) or any(Op.LOOKUP in d.ops for d in stated.defaults):
            return True
        # Only a watched socket can be stopped once it is open.
        if any(rule.when_marked and Op.CONNECT in rule.ops for rule in rules):
            return True
        # Unless its requests are read, a proxy is a way round any restriction on peers.
        return self._has_proxies and any(
            Op.CONNECT in rule.ops and rule.info.action is not Action.ALLOW
            for rule in (*rules, *stated.defaults)
        )

    def _flatten(self, name: str, heirs: tuple[str, ...]) -> Profile:
        if name in self._done:
            return self._done[name]
        profile, document = self._written[name]
        chain, parents = (*heirs, name), []
        for index, parent in enumerate(profile.extends):
            where = "profiles", name, "extends", index
            if parent not in self._written:
                hint = suggest(parent, [other for other in self._written if other != name])
                raise document.error(f"unknown profile {parent!r}; {hint}", *where)
            if parent in chain:
                circle = " -> ".join((*chain[chain.index(parent) :], parent))
                raise document.error(f"profiles extend each other in a circle: {circle}", *where)
            parents.append(self._flatten(parent, chain))

        layers = {name: self._ids[name], **self._inherit(name, parents)}
        if len(layers) >= MAX_LAYERS:
            cause = f"{name!r} extends more than the limit of {MAX_LAYERS - 2} profiles in all"
            raise document.error(cause, "profiles", name, "extends")
        demands = [profile.require_sdk, *(parent.require_sdk for parent in parents)]
        self._done[name] = Profile(
            profile.mode,
            _record(profile, parents),
            layers,
            run_by=profile.run_by,
            require_sdk=next(filter(None, demands), None),
        )
        return self._done[name]

    def _inherit(self, name: str, parents: list[Profile]) -> dict[str, frozenset[str]]:
        profile, document = self._written[name]
        held: dict[str, frozenset[str]] = {}
        for parent in parents:
            for layer_name, ids in parent.layers.items():
                held[layer_name] = held.get(layer_name, ids) | ids
        known = {rule_id for layer_name in held for rule_id in self._ids[layer_name]}
        for index, rule_id in enumerate(profile.without):
            where = "profiles", name, "without", index
            if rule_id in self._ids[protection.NAME] - known:
                raise document.error(f"{rule_id!r} protects the daemon and always holds", *where)
            if rule_id not in known:
                hint = suggest(rule_id, sorted(known))
                raise document.error(f"no extended profile has a rule {rule_id!r}; {hint}", *where)
        return {layer_name: ids.difference(profile.without) for layer_name, ids in held.items()}


def _record(profile: schema.Profile, parents: list[Profile]) -> frozenset[Op]:
    if profile.record is None and parents:
        return frozenset(op for parent in parents for op in parent.record)
    named = (Op.EXEC, Op.WRITE, Op.CONNECT) if profile.record is None else profile.record
    return frozenset(each for op in named for each in (op, *_RECORDED_WITH.get(op, ())))
