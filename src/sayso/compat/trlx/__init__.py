"""trlx's interface. docs/trlx.md describes it."""

from sayso.compat.trlx.trlx import train

__all__ = ["train"]
