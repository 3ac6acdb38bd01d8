"""Plans an attention call: places its arrays, then lists the dispatches of its route."""

from vk_sdpa.planning.builder import Builder
from vk_sdpa.planning.fused import Fused
from vk_sdpa.planning.info import DeviceInfo
from vk_sdpa.planning.passes import Passes
from vk_sdpa.planning.placement import Call, Placement
from vk_sdpa.planning.plan import Plan
from vk_sdpa.planning.selection import Choice


def plan_attention(call: Call, device: DeviceInfo, choice: Choice) -> Plan:
    builder = Builder(device, call.shift)
    placement = Placement(builder, call)
    if placement.views.get("lse", placement.views["result"]).size:
        schedule = Passes if choice.tiling.config.route == "split" else Fused
        schedule(builder, call.problem, choice.tiling, placement.views).dispatch_all()
        placement.deliver()
    return Plan(
        problem=call.problem,
        device_name=device.name,
        choice=choice,
        copies=tuple(placement.copies),
        commands=builder.commands(),
    )
