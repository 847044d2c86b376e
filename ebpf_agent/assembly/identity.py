"""DIDs, and the proof that whoever registers one holds its key."""

import hashlib

import base58
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from ebpf_agent.agents.instance import Registration
from ebpf_agent.audit.redact import redact
from ebpf_agent.errors import Error
from ebpf_agent.proto import assembly_pb2 as pb

MAX_TEXT = 256  # characters that are kept of anything that an agent or a gateway words

_ED25519 = b"\xed\x01"  # its multicodec prefix


def did_of(public_key: bytes) -> str:
    return "did:key:z" + base58.b58encode(_ED25519 + public_key).decode()


def topology_id(agent: pb.AgentId) -> str:
    path = f"{agent.org_id}/{agent.team_id}/{agent.agent_id}"
    return hashlib.sha256(path.encode()).hexdigest()[:32]


def proven(request: pb.RegisterRequest) -> Registration:
    """Checks the key and the signature. Only the gateway knows that the nonce is fresh."""
    agent = request.agent_id
    try:
        key = bytes.fromhex(request.public_key)
        verifier = Ed25519PublicKey.from_public_bytes(key)
        verifier.verify(request.possession_proof, request.registration_nonce)
    except ValueError, InvalidSignature:
        raise Error("its key did not sign the challenge") from None
    if agent.agent_id != did_of(key):
        raise Error("its DID belongs to another key")
    if max(len(agent.org_id), len(agent.team_id)) > MAX_TEXT:
        raise Error(f"its org or team is over the limit of {MAX_TEXT} characters")
    return Registration(
        did=agent.agent_id,
        name=recordable(request.name),
        org=agent.org_id,
        team=agent.team_id,
        parent=request.parent_agent_id[:MAX_TEXT],
        delegation_reason=recordable(request.delegation_reason),
        spawned_by_tool=recordable(request.spawned_by_tool),
    )


def recordable(text: str) -> str:
    # Cut last, as half a secret no longer looks like one.
    return redact(text[: 16 * MAX_TEXT])[:MAX_TEXT]
