"""How a setting is declared and checked. `EngineConfig` and `SamplingParams` are built from this."""

from loopserve.settings.declaration import changed_settings, check_settings, declared, setting

__all__ = ["changed_settings", "check_settings", "declared", "setting"]
