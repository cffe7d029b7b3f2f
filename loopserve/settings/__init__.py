"""How a setting is declared and checked. `EngineConfig` and `SamplingParams` are built from this."""

from loopserve.settings.declaration import check_settings, declared, setting

__all__ = ["check_settings", "declared", "setting"]
