"""Rotary frequencies, from the old config spelling (rope_theta, rope_scaling) or the new (rope_parameters)."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from quantserve.models.describe.config import Config

_USUAL_THETA = 10000


@dataclass(frozen=True)
class RopeSpec:
    frequencies: tuple[float, ...]  # radians a position, for each pair of rotated dimensions
    max_positions: int
    magnitude: float = 1.0  # multiplies cosines and sines
    axes: tuple[int, ...] | None = None  # for images: whether each frequency follows time, height or width


def rope_settings(config: Config) -> Config:
    """Both spellings as one section, with transformers' precedence."""
    name = "rope_scaling" if config.section("rope_scaling").values else "rope_parameters"
    section = config.section(name)
    values = {key: config.values[key] for key in ("rope_theta", "partial_rotary_factor") if config.has(key)}
    if section.has("type"):
        values["rope_type"] = section.values["type"]
    values |= {key: value for key, value in section.values.items() if value is not None}
    if "truncate" in section.values and not section.has("truncate"):
        values["truncate"] = False  # the one null that does not mean the default
    if config.has("original_max_position_embeddings"):  # the one key that wins from the top level
        values["original_max_position_embeddings"] = config.values["original_max_position_embeddings"]
    if any(isinstance(value, dict) for value in values.values()):
        config.refuse(name, "all layers must share one. Choose another model", "unsupported_rope")
    if name == "rope_scaling" and not section.has("rope_theta"):
        _check_hidden_base(config.section("rope_parameters"), values.get("rope_theta", _USUAL_THETA))
    return replace(section, values=values, path=section.path if section.values else config.path)


def _check_hidden_base(parameters: Config, theta: object) -> None:
    """Whoever adds rope_scaling to a newer config does not mean to change the base, but in transformers it does."""
    if parameters.has("rope_theta") and parameters.values["rope_theta"] != theta:
        why = (
            f"rope_scaling replaces all of rope_parameters, which leaves a base of {theta}. "
            "Move the keys of rope_scaling into rope_parameters"
        )
        parameters.refuse("rope_theta", why)


def describe_rope(config: Config, head_dim: int, *, partial: bool = False) -> RopeSpec:
    settings = rope_settings(config)
    share = settings.number("partial_rotary_factor", 1, most=1)
    if share != 1 and not partial:
        why = "this architecture rotates whole heads. Choose another model"
        settings.refuse("partial_rotary_factor", why, "unsupported_rope")
    width = int(head_dim * share)
    config.require(width > 0 and width % 2 == 0, "head_dim", "such that an even number of dimensions is rotated")
    theta = settings.number("rope_theta", _USUAL_THETA, above=1)
    plain = RopeSpec(
        tuple(theta ** (-pair / width) for pair in range(0, width, 2)), config.size("max_position_embeddings", 2048)
    )
    kind = settings.choice("rope_type", ("default", "linear", "dynamic", "llama3", "yarn", "mrope"), "unsupported_rope")
    # Dynamic scaling changes nothing up to max_position_embeddings, and we serve no further:
    # beyond it each new token would change the keys that are already cached.
    scale = {"linear": _linear, "llama3": _llama3, "yarn": _yarn}.get(kind)
    return scale(plain, settings) if scale and not config.problems else plain


def _linear(rope: RopeSpec, settings: Config) -> RopeSpec:
    factor = settings.number("factor", most=4096)
    slowed = _slow_down(rope, factor, [1.0] * len(rope.frequencies))
    return replace(slowed, max_positions=int(rope.max_positions * max(factor, 1)))


def _llama3(rope: RopeSpec, settings: Config) -> RopeSpec:
    trained = settings.size("original_max_position_embeddings", rope.max_positions)
    low, high = settings.number("low_freq_factor", 1), settings.number("high_freq_factor", 4)
    settings.require(high > low, "high_freq_factor", "above low_freq_factor")
    turns = [trained * frequency / math.tau for frequency in rope.frequencies]
    return _slow_down(rope, settings.number("factor"), [1 - _ramp(turn, low, high) for turn in turns])


def _yarn(rope: RopeSpec, settings: Config) -> RopeSpec:
    trained = settings.size("original_max_position_embeddings", rope.max_positions)
    factor = settings.number("factor", rope.max_positions / trained, most=4096)
    theta = settings.number("rope_theta", _USUAL_THETA)
    pairs = len(rope.frequencies)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(trained / (times * math.tau)) / math.log(theta)

    def sharpening(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    first, last = pair_that_turns(settings.number("beta_fast", 32)), pair_that_turns(settings.number("beta_slow", 1))
    if settings.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    shares = [_ramp(pair, max(first, 0), min(last, 2 * pairs - 1)) for pair in range(pairs)]
    magnitude = sharpening(1)
    if settings.values.get("mscale") and settings.values.get("mscale_all_dim"):
        magnitude = sharpening(settings.number("mscale")) / sharpening(settings.number("mscale_all_dim"))
    return replace(
        _slow_down(rope, factor, shares),
        magnitude=settings.number("attention_factor", magnitude),
        max_positions=max(rope.max_positions, int(trained * factor)),
    )


def _slow_down(rope: RopeSpec, factor: float, shares: list[float]) -> RopeSpec:
    """Move each frequency its share of the way to `frequency / factor`."""
    blended = (f * (1 - share + share / factor) for f, share in zip(rope.frequencies, shares, strict=True))
    return replace(rope, frequencies=tuple(blended))


def _ramp(x: float, start: float, end: float) -> float:
    return min(max((x - start) / ((end - start) or 1e-3), 0), 1)
