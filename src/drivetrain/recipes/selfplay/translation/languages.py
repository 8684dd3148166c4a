"""Language codes, directions between languages, and telling which language a text is in."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import permutations
from typing import NamedTuple

from drivetrain.errors import InputError

# By lingua's ISO 639-3 code. The rest are written in Latin letters, and FLORES has the same code for them.
_FLORES = {
    "ara": "arb_Arab", "aze": "azj_Latn", "bel": "bel_Cyrl", "ben": "ben_Beng", "bul": "bul_Cyrl", "ell": "ell_Grek",
    "fas": "pes_Arab", "guj": "guj_Gujr", "heb": "heb_Hebr", "hin": "hin_Deva", "hye": "hye_Armn", "jpn": "jpn_Jpan",
    "kat": "kat_Geor", "kaz": "kaz_Cyrl", "kor": "kor_Hang", "lav": "lvs_Latn", "mar": "mar_Deva", "mkd": "mkd_Cyrl",
    "mon": "khk_Cyrl", "msa": "zsm_Latn", "pan": "pan_Guru", "rus": "rus_Cyrl", "sqi": "als_Latn", "srp": "srp_Cyrl",
    "swa": "swh_Latn", "tam": "tam_Taml", "tel": "tel_Telu", "tha": "tha_Thai", "ukr": "ukr_Cyrl", "urd": "urd_Arab",
    "zho": "zho_Hans",
}  # fmt: skip
_NAMES = {"nob": "Norwegian Bokmål", "nno": "Norwegian Nynorsk", "slv": "Slovenian"}
_ALIASES = {
    "zho_Hans": "cmn cmn_hans zh_hans zh_cn", "zho_Hant": "cmn_hant zh_hant zh_tw zh_hk", "nob_Latn": "no nor",
    "est_Latn": "ekk ekk_latn",
}  # fmt: skip
_TAG = re.compile(r"(?P<language>[a-z]{2,3})(_(?P<script>[a-z]{4}))?(_(?P<region>[a-z]{2}|\d{3}))?")
_SCRIPTS = {  # where a region writes a language in another script than its usual one
    ("zho", "tw"): "hant", ("zho", "hk"): "hant", ("zho", "mo"): "hant", ("pan", "pk"): "arab", ("aze", "ir"): "arab",
    ("kaz", "cn"): "arab", ("mon", "cn"): "mong", ("srp", "me"): "latn",
}  # fmt: skip
_WIDESPREAD = ("eng", "spa", "fra", "deu", "ita", "por", "rus", "zho", "ara")


@dataclass(frozen=True, order=True)
class Language:
    """A language that can be translated and detected."""

    code: str  # as in FLORES-200
    name: str  # in English, for prompts
    iso: str  # the ISO 639-3 code by which it is detected

    def __str__(self) -> str:
        return self.code


class Direction(NamedTuple):
    """A source language and a target language."""

    source: Language
    target: Language

    def __str__(self) -> str:
        return f"{self.source}-{self.target}"

    @property
    def back(self) -> "Direction":
        """The reverse direction."""
        return Direction(self.target, self.source)

    @property
    def group(self) -> str:
        """Its group in evaluations: `en-x`, `x-en` or `x-x`."""
        return "-".join("en" if side == ENGLISH else "x" for side in self)


@functools.cache
def _known() -> dict[str, Language]:
    """The languages, under each spelling of their codes and names in lower case."""
    import lingua  # it is 96 MB, and only translation needs it

    known = {"zho_hant": Language("zho_Hant", "Traditional Chinese", "zho")}
    for each in lingua.Language.all():
        iso = each.iso_code_639_3.name.lower()
        found = Language(_FLORES.get(iso, f"{iso}_Latn"), _NAMES.get(iso, each.name.title()), iso)
        spellings = found.code, found.code[:3], iso + found.code[3:], iso, each.iso_code_639_1.name, found.name
        known |= {spelling.lower(): found for spelling in spellings}
    return known | {alias: known[code.lower()] for code, aliases in _ALIASES.items() for alias in aliases.split()}


def find_language(code: str) -> Language | None:
    """The language with a FLORES or ISO 639 code, or an English name, in any letter case; or None.

    A code may have a script and a region. A region is dropped unless it decides the script. A script that the language
    is not known in gives None.
    """
    key = code.strip().lower().replace("-", "_")
    parts = _TAG.fullmatch(key)
    if key in _known() or not parts or not (base := _known().get(parts["language"])):
        return _known().get(key)
    script = parts["script"] or _SCRIPTS.get((base.iso, parts["region"]))
    return _known().get(f"{base.iso}_{script}") if script else base


def language(code: str) -> Language:
    """Like `find_language`, but refuses an unknown code."""
    if found := find_language(code):
        return found
    raise InputError(
        f"unknown language code {code!r:.40}; give a FLORES code such as deu_Latn or an ISO code such as de, for one "
        "of the 75 languages that lingua can detect"
    )


ENGLISH = Language("eng_Latn", "English", "eng")


def direction(source: str, target: str) -> Direction:
    """The direction between the languages of two codes, which must differ."""
    found = Direction(language(source), language(target))
    if found.source == found.target:
        raise InputError(f"{source} and {target} are both {found.source.name}")
    return found


def _listed(entries: Iterable[str]) -> list[str]:
    return [part.strip() for entry in entries for part in entry.split(",") if part.strip()]


def languages(codes: Iterable[str]) -> list[Language]:
    """The distinct languages of some codes, sorted. An entry may hold several, with commas."""
    return sorted({language(code) for code in _listed(codes)})


def directions(names: Iterable[str], among: list[Language]) -> list[Direction]:
    """The directions that names such as `de-fr` or `en-x` stand for; with no names, all. One can occur twice."""
    every, chosen = [Direction(*pair) for pair in permutations(among, 2)], []
    for name in _listed(names):
        sides = re.split(r"-|2|→", name.lower())
        if len(sides) > 2:  # a code may have hyphens of its own, as zho-TW has
            cuts = [("-".join(sides[:at]), "-".join(sides[at:])) for at in range(1, len(sides))]
            known = [cut for cut in cuts if all(side in ("x", "all") or find_language(side) in among for side in cut)]
            sides = list(known[0]) if len(known) == 1 else sides
        if len(sides) != 2 and sides != ["all"]:
            raise InputError(f"{name!r:.40} is no direction; write it like de-fr, deu_Latn-fra_Latn, en-x or x-x")
        sources, targets = (_side(side, among) for side in (sides[0], sides[-1]))
        if not (found := [each for each in every if each.source in sources and each.target in targets]):
            raise InputError(f"there is no direction {name} among {', '.join(map(str, among))}")
        chosen += found
    return chosen or every


def _side(name: str, among: list[Language]) -> list[Language]:
    """The languages that one side of a direction's name stands for."""
    if name in ("x", "all"):
        return [each for each in among if name == "all" or each != ENGLISH]
    return [language(name)]


class Detector:
    """A language detector.

    It chooses among the given languages and those that models stray into, which is quicker and surer than among all.
    """

    def __init__(self, among: Iterable[Language]) -> None:
        import lingua

        codes = [lingua.IsoCode639_3.from_str(iso) for iso in {*(each.iso for each in among), *_WIDESPREAD}]
        detector = lingua.LanguageDetectorBuilder.from_iso_codes_639_3(*codes).build()
        self._detect = functools.lru_cache(2**16)(detector.detect_language_of)

    def __call__(self, text: str) -> str | None:
        """A `Language.iso`, or None for a text that shows no language."""
        found = self._detect(text[:1000])
        return found.iso_code_639_3.name.lower() if found else None
