"""ColossalAI's hook classes, for packages that would otherwise import it before it is patched."""

from colossalai.legacy.trainer.hooks import BaseHook, SaveCheckpointHook, TensorboardHook

__all__ = ["BaseHook", "SaveCheckpointHook", "TensorboardHook"]
