"""The rules of the Trans-Zero paper and of its code, as defaults that the user's own settings override."""

from typing import Any

_SHARED: dict[str, dict[str, Any]] = {
    "translation": {"varied": True},
    "sampling": {"samples": 5, "temperature": 0.5, "max_new_tokens": 200},
    "search": {
        "greedy": False, "bridged": 0, "expansions": 20, "plain_temperature": 0.1, "width": 5, "depth": 2,
        "simulate_first": False, "free": True, "floor": 0.25, "round_trip": 1.0, "direct": 0.0, "agreement": 0.0,
        "faults": "halve", "rank_by": "utility",
    },
    "data": {"held_out": 0},
    "selfplay": {"targets": "one", "passes": 3, "back_translation": 0.0, "replay": 0.0},
    "preference": {"beta": 0.1, "nll_weight": 0.0, "weight": 1.0},
}  # fmt: skip
_OWN: dict[str, dict[str, dict[str, Any]]] = {
    "paper": {
        "search": {"selection": "node", "merge": "examples", "duplicates": "mean", "pairs": "sort"},
        "selfplay": {"reference": "round"},
        "preference": {"loss": "sppo"},
    },
    "original": {
        "search": {"selection": "leaf", "merge": "likelier", "duplicates": "sum", "pairs": "scan"},
        "selfplay": {"reference": "start"},
        "preference": {"loss": "sppo_hard"},
    },
}


def with_preset(given: Any, sections: Any) -> Any:
    """The given settings over those of their `search.preset`, in the sections that the command has."""
    search = given.get("search") if isinstance(given, dict) else None
    name = search.get("preset") if isinstance(search, dict) else None
    if not (isinstance(name, str) and name in _OWN):
        return given
    return given | {
        section: values | _OWN[name].get(section, {}) | given.get(section, {})
        for section, values in _SHARED.items()
        if section in sections and isinstance(given.get(section, {}), dict)
    }
