"""Plans an attention call: places its arrays, then lists the dispatches of its route."""

from vk_sdpa.planning.builder import Builder
from vk_sdpa.planning.fused import Fused
from vk_sdpa.planning.info import DeviceInfo
from vk_sdpa.planning.passes import Passes
from vk_sdpa.planning.placement import Call, Placement
from vk_sdpa.planning.plan import Plan
from vk_sdpa.planning.problem import THIN_QUERIES
from vk_sdpa.planning.selection import Choice


def plan_attention(call: Call, device: DeviceInfo, choice: Choice) -> Plan:
    builder = Builder(device, call.shift)
    placement, route = Placement(builder, call), choice.tiling.config.route
    if placement.views.get("lse", placement.views["result"]).size:
        schedule = Passes if route == "split" else Fused
        schedule(builder, call.problem, choice.tiling, placement.views).dispatch_all()
        placement.deliver()
    # A prompt needs a recording for each layer's K and V. Padding costs these routes little.
    arrays = call.arrays
    keys_stay = "new_k" in arrays or (arrays["q"].on_host and not arrays["k"].on_host)
    is_prompt = keys_stay and call.problem.q_len > THIN_QUERIES
    return Plan(
        problem=call.problem,
        device_name=device.name,
        choice=choice,
        copies=tuple(placement.copies),
        commands=builder.commands(pads_grids=is_prompt and route in ("tiled", "matrix", "decode")),
    )
