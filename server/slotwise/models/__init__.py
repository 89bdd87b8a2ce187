"""Find, download and convert a model."""

from slotwise.models.source import locate, locate_companion, locate_draft

__all__ = ["locate", "locate_companion", "locate_draft"]
