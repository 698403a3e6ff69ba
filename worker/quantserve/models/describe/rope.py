"""Rotary frequencies, from the old config spelling (rope_theta, rope_scaling) or the new (rope_parameters)."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from quantserve.models.describe.config import Config

_USUAL_THETA = 10000
_LARGEST_FACTOR = 4096
_USUAL_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "mrope", "divided")


@dataclass(frozen=True, kw_only=True)
class QueryScaleSpec:
    """Queries are multiplied by `1 + beta * log(1 + position // period)`, which sharpens attention far out."""

    beta: float
    period: int


@dataclass(frozen=True, kw_only=True)
class RopeSpec:
    frequencies: tuple[float, ...]  # radians a position, for each pair of rotated dimensions
    magnitude: float = 1.0  # multiplies cosines and sines
    axes: tuple[int, ...] | None = None  # for images: whether each frequency follows time, height or width
    short_context: int = 0  # LongRoPE: a sequence of at most so many tokens has `short_frequencies` instead
    short_frequencies: tuple[float, ...] = ()
    query_scale: QueryScaleSpec | None = None

    def __post_init__(self) -> None:
        if self.axes is not None and len(self.axes) != len(self.frequencies):
            raise ValueError(f"There are {len(self.axes)} axes for {len(self.frequencies)} frequencies.")
        if len(self.short_frequencies) != (len(self.frequencies) if self.short_context else 0):
            raise ValueError(f"A short context of {self.short_context} has {len(self.short_frequencies)} frequencies.")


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


def read_rope(
    config: Config, head_dim: int, *, partial: bool = False, types: tuple[str, ...] = _USUAL_TYPES
) -> RopeSpec:
    """`partial` says whether the architecture can rotate only the first part of a head. `types` are those it has."""
    settings = rope_settings(config)
    kind = settings.choice("rope_type", types, "unsupported_rope")
    share = settings.number("partial_rotary_factor", 1, most=1)
    if kind == "proportional":
        return _proportional(settings, head_dim, share)
    if share != 1 and not partial:
        why = "this architecture rotates whole heads. Choose another model"
        settings.refuse("partial_rotary_factor", why, "unsupported_rope")
    width = int(head_dim * share)
    config.require(width > 0 and width % 2 == 0, "head_dim", "such that an even number of dimensions is rotated")
    theta = settings.number("rope_theta", _USUAL_THETA, above=1)
    plain = RopeSpec(frequencies=tuple(theta ** (-2 * pair / width) for pair in range(width // 2)))
    stretches = {"linear": _linear, "llama3": _llama3, "yarn": _yarn, "longrope": _longrope, "divided": _divided}
    stretch = stretches.get(kind)
    declared = _declared_positions(config)
    if stretch is None or config.problems:
        return plain
    return stretch(plain, settings, declared)


def read_max_positions(config: Config) -> int:
    """The longest context, which some kinds of scaling stretch beyond max_position_embeddings.

    Dynamic scaling changes nothing up to there, and we serve no further: each new token would change the cached keys.
    """
    settings, declared = rope_settings(config), _declared_positions(config)
    kind = rope_type(settings)
    if kind == "linear":
        return max(declared, int(declared * settings.number("factor", most=_LARGEST_FACTOR)))
    if kind == "yarn":
        trained, factor = _yarn_stretch(settings, declared)
        return max(declared, int(trained * factor))
    return declared


def read_query_scale(config: Config) -> QueryScaleSpec:
    """Mistral's, which it keeps among the RoPE's settings."""
    settings = rope_settings(config)
    period = settings.size("original_max_position_embeddings", _declared_positions(config))
    return QueryScaleSpec(beta=settings.number("llama_4_scaling_beta", above=-1e-30), period=period)


def read_score_sharpening(config: Config) -> float:
    """DeepSeek's YaRN multiplies whole scores by this, and not only their rotated part."""
    settings = rope_settings(config)
    if rope_type(settings) == "default" or not settings.values.get("mscale_all_dim"):
        return 1.0
    return _sharpening(settings.number("factor", most=_LARGEST_FACTOR), settings.number("mscale_all_dim")) ** 2


def rope_type(settings: Config) -> str:
    """`read_rope` refuses one that the architecture lacks."""
    return str(settings.values.get("rope_type", "default")).lower()


def _declared_positions(config: Config) -> int:
    return config.size("max_position_embeddings", 2048)


def _linear(rope: RopeSpec, settings: Config, declared: int) -> RopeSpec:
    return _slow_down(rope, settings.number("factor", most=_LARGEST_FACTOR), [1.0] * len(rope.frequencies))


def _llama3(rope: RopeSpec, settings: Config, declared: int) -> RopeSpec:
    trained = settings.size("original_max_position_embeddings", declared)
    low, high = settings.number("low_freq_factor", 1), settings.number("high_freq_factor", 4)
    settings.require(high > low, "high_freq_factor", "above low_freq_factor")
    turns = [trained * frequency / math.tau for frequency in rope.frequencies]
    return _slow_down(rope, settings.number("factor"), [1 - _ramp(turn, low, high) for turn in turns])


def _yarn_stretch(settings: Config, declared: int) -> tuple[int, float]:
    """The context that the model was trained with, and the factor that stretches it."""
    trained = settings.size("original_max_position_embeddings", declared)
    return trained, settings.number("factor", declared / trained, most=_LARGEST_FACTOR)


def _yarn(rope: RopeSpec, settings: Config, declared: int) -> RopeSpec:
    trained, factor = _yarn_stretch(settings, declared)
    theta = settings.number("rope_theta", _USUAL_THETA)
    pairs = len(rope.frequencies)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(trained / (times * math.tau)) / math.log(theta)

    first, last = pair_that_turns(settings.number("beta_fast", 32)), pair_that_turns(settings.number("beta_slow", 1))
    if settings.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    shares = [_ramp(pair, max(first, 0), min(last, 2 * pairs - 1)) for pair in range(pairs)]
    magnitude = _sharpening(factor, 1)
    if settings.values.get("mscale") and settings.values.get("mscale_all_dim"):
        magnitude = _sharpening(factor, settings.number("mscale"))
        magnitude /= _sharpening(factor, settings.number("mscale_all_dim"))
    return replace(_slow_down(rope, factor, shares), magnitude=settings.number("attention_factor", magnitude))


def _sharpening(factor: float, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def _longrope(rope: RopeSpec, settings: Config, declared: int) -> RopeSpec:
    trained = settings.size("original_max_position_embeddings", declared, least=2)
    stretch = max(settings.number("factor", declared / trained), 1)
    magnitude = math.sqrt(1 + math.log(stretch) / math.log(max(trained, 2)))
    return RopeSpec(
        frequencies=_divided_by(rope, settings, "long_factor"),
        magnitude=settings.number("attention_factor", magnitude),
        short_context=trained,
        short_frequencies=_divided_by(rope, settings, "short_factor"),
    )


def _divided(rope: RopeSpec, settings: Config, declared: int) -> RopeSpec:
    """Not a type of transformers': a GGUF file has Llama 3's scaling only as a divisor for each frequency."""
    return replace(rope, frequencies=_divided_by(rope, settings, "divisors"))


def _divided_by(rope: RopeSpec, settings: Config, key: str) -> tuple[float, ...]:
    factors, pairs = settings.items(key, (int, float)), len(rope.frequencies)
    if len(factors) != pairs or not all(factor > 0 for factor in factors):
        settings.require(False, key, f"{pairs} positive numbers")
        return rope.frequencies
    return tuple(frequency / factor for frequency, factor in zip(rope.frequencies, factors, strict=True))


def _proportional(settings: Config, head_dim: int, share: float) -> RopeSpec:
    """The whole head's pairs and frequencies, of which only the first `share` turn."""
    settings.require(head_dim % 2 == 0, "rope_type", "used with an even head_dim")
    theta, factor = settings.number("rope_theta", _USUAL_THETA, above=1), settings.number("factor", 1)
    turning = [theta ** (-2 * pair / head_dim) / factor for pair in range(int(share * head_dim // 2))]
    return RopeSpec(frequencies=(*turning, *[0.0] * (head_dim // 2 - len(turning))))


def _slow_down(rope: RopeSpec, factor: float, shares: list[float]) -> RopeSpec:
    """Move each frequency its share of the way to `frequency / factor`."""
    blended = (f * (1 - share + share / factor) for f, share in zip(rope.frequencies, shares, strict=True))
    return replace(rope, frequencies=tuple(blended))


def _ramp(x: float, start: float, end: float) -> float:
    return min(max((x - start) / ((end - start) or 1e-3), 0), 1)
