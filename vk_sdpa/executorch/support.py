"""Which attention calls the delegate takes, and which nodes go with each."""

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from vk_sdpa.executorch import nodes
from vk_sdpa.executorch.nodes import NodeCall
from vk_sdpa.graph.model import Op
from vk_sdpa.planning.problem import MAX_HEAD_DIM

# The blob's format has no code for bfloat16.
_FLOAT_TYPES = (torch.float32, torch.float16)
_MASK_TYPES = (*_FLOAT_TYPES, torch.bool)


def reason_to_decline(call: NodeCall) -> str | None:
    if call.op is Op.QUANTIZED_SDPA:
        return "its caches are quantized"
    args = call.args
    q, k, v = (args[key].meta["val"] for key in ("q", "k", "v"))
    if q.dtype not in _FLOAT_TYPES:
        return f"its type is {q.dtype}, and the delegate takes float32 and float16"
    if args["mask"] and (dtype := args["mask"].meta["val"].dtype) not in _MASK_TYPES:
        return f"its mask is {dtype}"
    if any(isinstance(args[key], Node) for key in ("scale", "dropout", "causal")):
        return "its scale, dropout or is_causal is computed at run time"
    if args["dropout"] != 0:
        return f"it has dropout {args['dropout']}"
    if not q.dim() == k.dim() == v.dim() <= 4:
        return f"q, k and v have {q.dim()}, {k.dim()} and {v.dim()} axes, not the same 2 to 4"
    if not all(statically_known_true(x.shape[-1] <= MAX_HEAD_DIM) for x in (q, v)):
        return f"its head size may pass the limit of {MAX_HEAD_DIM}"
    if call.op is Op.SDPA and _broadcasts(q.shape, k.shape, v.shape):
        return f"q {list(q.shape)}, k {list(k.shape)} and v {list(v.shape)} need broadcasting"
    return None


def _broadcasts(q: torch.Size, k: torch.Size, v: torch.Size) -> bool:
    """The operator shares K and V among query heads, and along no other axis."""
    conditions = [a == b for a, b in zip(k[:-2], v[:-2], strict=True)]
    conditions += [a == b for a, b in zip(q[:-3], k[:-3], strict=True)]
    if len(q) > 2:
        conditions.append(statically_known_true(q[-3] == k[-3]) or q[-3] % k[-3] == 0)
    return not all(map(statically_known_true, conditions))


def cache_nodes(call: NodeCall, program: ExportedProgram) -> set[Node]:
    """The buffers and updates behind `call`'s K and V, if they can move to the device with it.

    They can when nothing else in the graph sees them. Otherwise the set is empty.
    """
    group: set[Node] = set()
    writers = [call]
    if call.op is Op.CUSTOM_SDPA:
        writers = []
        for key in ("k", "v"):
            source, permutes = nodes.before_round_trip(call.args[key])
            writer = nodes.parse(source.all_input_nodes[0]) if nodes.is_getitem(source) else None
            if writer is None or writer.op is not Op.UPDATE_CACHE:
                return set()
            group.update(permutes)
            writers.append(writer)
        if writers[0].args["position"] != writers[1].args["position"]:
            return set()

    buffers = {buffer for writer in writers for buffer in writer.written}
    signature = program.graph_signature
    if len(buffers) != 2 or any(writer.writes_to_view for writer in writers):
        return set()
    if any(buffer.name not in signature.inputs_to_buffers for buffer in buffers):
        return set()

    group |= buffers | {writer.node for writer in writers}
    group |= {user for writer in writers for user in writer.node.users}
    results = {call.node} | {user for user in call.node.users if nodes.is_result(user)}
    for node in group - results:
        seen_outside = any(
            user not in group | results and user.op != "output" for user in node.users
        )
        if seen_outside or node.name in signature.user_outputs:
            return set()
    return group
