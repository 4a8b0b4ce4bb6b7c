"""From an optimizer of one framework to code for another."""

from .translation import FRAMEWORKS, Translation, translate

__all__ = ["FRAMEWORKS", "Translation", "translate"]
