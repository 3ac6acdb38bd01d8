"""Serialized programs: flatbuffers -> a Graph -> a Recipe of attention ops -> a Program."""

from vk_sdpa.graph.program import Program, load

__all__ = ["Program", "load"]
