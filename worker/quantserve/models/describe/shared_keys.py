"""Keys that no family's config declares, and that transformers' shared code applies to every model."""

from quantserve.models.describe.config import Config


def check_shared_keys(config: Config, *, reads_per_layer_config: bool) -> None:
    """Refuse those that would change the result."""
    text, vision = config.section("text_config"), config.section("vision_config")
    for section in (config, text):
        if not section.values.get("is_causal", True):  # transformers takes null for false
            why = "quantserve computes only causal attention. Choose another model, or remove the key if it is one"
            section.refuse("is_causal", why, "unsupported_architecture")
    for section in (config, text, vision):
        is_read = reads_per_layer_config and section is (text if text.values else config)
        if section.values.get("per_layer_config") and not is_read:
            why = "all layers must share their settings. Choose another model"
            section.refuse("per_layer_config", why, "unsupported_architecture")
