"""Interprets class names: their malignancy, their synonyms, and how one set's classes map onto another's.

The rules are asymmetric. A name is benign only if the vocabulary accounts for every word in it. It is malignant if it
leads with a malignant diagnosis that nothing negates or questions. Every other name has unknown malignancy.
"""

import functools
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from skinray.datasets import diagnoses
from skinray.datasets.diagnoses import Diagnosis, Malignancy
from skinray.errors import InputError

# Punctuation is dropped, except inside a number. Signs stay, because they can be all that distinguishes two classes:
# "braf+" and "braf-", "<1 mm" and ">1 mm". A hyphen is a sign unless it joins two words or stands between two spaces.
_TOKEN = re.compile(r"\.?\d+(?:[.,:_-]\d+)*|[^\W\d_]+|(?<=\S)-(?!\S)|(?<!\S)-(?!\s)|[^\w\s.,;:()\[\]\"“”-]")
_MALIGNANT_WORD = re.compile(r"(?!pseudo|non|pre)\w*(carcinoma|sarcoma)s?")
_MAX_TERM_TOKENS = 12
_ALTERNATIVES = frozenset({"or", "/"})
_CONJUNCTIONS = _ALTERNATIVES | {"and", "&", "+"}


@dataclass(frozen=True)
class ClassMalignancy:
    """A partition of `classes` by malignancy. Each list is in the order of `classes`."""

    classes: list[str]
    malignant: list[str]
    benign: list[str]
    unknown: list[str]


def infer_malignancy(name: str) -> Malignancy:
    """Return the malignancy that the class name `name` states."""
    return _parse_name(name).malignancy


def resolve_malignancy(
    classes: Sequence[str], malignant: Collection[str] = (), benign: Collection[str] = ()
) -> ClassMalignancy:
    """Partition `classes` by the stored lists `malignant` and `benign`, and by name where neither has the class.

    Datasets and models that stored only `malignant` therefore get the same answer as new ones.
    """
    stored = dict.fromkeys(benign, Malignancy.BENIGN) | dict.fromkeys(malignant, Malignancy.MALIGNANT)
    partition: dict[Malignancy, list[str]] = {malignancy: [] for malignancy in Malignancy}
    for name in classes:
        partition[stored.get(name) or infer_malignancy(name)].append(name)
    return ClassMalignancy(
        list(classes), partition[Malignancy.MALIGNANT], partition[Malignancy.BENIGN], partition[Malignancy.UNKNOWN]
    )


def override_malignancy(current: ClassMalignancy, malignant: Sequence[str], benign: Sequence[str]) -> ClassMalignancy:
    """Return `current` with the values of `--malignant` and `--benign` applied. They may be synonyms of a class."""
    new_malignant = {_require_class("--malignant", name, current.classes) for name in malignant}
    new_benign = {_require_class("--benign", name, current.classes) for name in benign}
    if conflicts := new_malignant & new_benign:
        raise InputError(f"the class {min(conflicts)!r} is given as both --malignant and --benign")
    return resolve_malignancy(
        current.classes, (set(current.malignant) - new_benign) | new_malignant, {*current.benign, *new_benign}
    )


def get_class_title(name: str) -> str:
    """Return the diagnosis that `name` abbreviates or respells, or else `name` itself."""
    diagnosis = _find_diagnosis(name)
    return diagnosis.title if diagnosis else name


def get_class_key(name: str) -> str:
    """Return a key that is equal for names that are synonyms or differ only in case, spacing or punctuation."""
    return _get_spelling_key(get_class_title(name))


def find_same_class(name: str, classes: Sequence[str]) -> str | None:
    """Return the item of `classes` that is `name` or a synonym of it, or None unless there is exactly one."""
    if name in classes:
        return name
    for get_key in (_get_spelling_key, get_class_key):
        key = get_key(name)
        if matches := [other for other in classes if get_key(other) == key]:
            return matches[0] if len(matches) == 1 else None
    return None


def match_classes(dataset_classes: Sequence[str], model_classes: Sequence[str]) -> dict[str, str | None]:
    """Map each of `dataset_classes` to the item of `model_classes` that counts as correct, or None.

    A class may map to a wider one ("melanoma in situ" to "mel"), but never to a narrower one.
    """
    return {
        name: find_same_class(name, model_classes) or _find_wider_class(name, model_classes) for name in dataset_classes
    }


def _require_class(option: str, name: str, classes: Sequence[str]) -> str:
    match = find_same_class(name, classes)
    if match is None:
        raise InputError(f"{option} {name!r} is none of the classes: {', '.join(map(repr, classes))}")
    return match


def _find_wider_class(name: str, classes: Sequence[str]) -> str | None:
    """Return the narrowest item of `classes` that includes `name`, or None unless there is exactly one."""
    parsed = _parse_name(name)
    candidates = {other: _parse_name(other) for other in classes}
    for diagnosis in parsed.lineage:
        qualifier_counts = {
            other: len(candidate.qualifiers)
            for other, candidate in candidates.items()
            if candidate.lineage[:1] == (diagnosis,) and candidate.qualifiers <= parsed.qualifiers
        }
        if qualifier_counts:
            max_count = max(qualifier_counts.values())
            matches = [other for other, count in qualifier_counts.items() if count == max_count]
            return matches[0] if len(matches) == 1 else None
    return None


def _tokenize(text: str) -> list[str]:
    text = unicodedata.normalize("NFKC", text).casefold().strip()
    return _TOKEN.findall(re.sub("['’`]", "", re.sub("[‐–—]", "-", text)))


@functools.lru_cache(maxsize=4096)
def _get_spelling_key(name: str) -> str:
    return "".join(_tokenize(name)) or name


def _get_term_key(tokens: Sequence[str]) -> str:
    """Return the vocabulary key of `tokens`, which ignores accents and British spelling."""
    key = re.sub("[\u0300-\u0327]", "", unicodedata.normalize("NFD", "".join(tokens)))
    return re.sub("[aoæœ]e|[æœ]", "e", key).replace("our", "or")


def _parse_terms(terms: str) -> list[str]:
    return [_get_term_key(_tokenize(term)) for term in terms.split(",") if term]


class _Vocabulary:
    """The `diagnoses` module, indexed by term key."""

    def __init__(self) -> None:
        self.synonyms: dict[str, Diagnosis] = {}
        self.abbreviations: dict[str, Diagnosis] = {}
        self.subtypes: dict[str, Diagnosis] = {}
        self.qualifiers: dict[Diagnosis, set[str]] = {}
        for diagnosis in diagnoses.DIAGNOSES:
            self.synonyms |= dict.fromkeys(_parse_terms(f"{diagnosis.title},{diagnosis.synonyms}"), diagnosis)
            self.abbreviations |= dict.fromkeys(_parse_terms(diagnosis.abbreviations), diagnosis)
            self.subtypes |= dict.fromkeys(_parse_terms(diagnosis.subtypes), diagnosis)
            self.qualifiers[diagnosis] = set(_parse_terms(diagnosis.qualifiers))
        self.benign_qualifiers = set(_parse_terms(diagnoses.BENIGN_QUALIFIERS))
        self.hedges = set(_parse_terms(diagnoses.HEDGES))
        self.associations = set(_parse_terms(diagnoses.ASSOCIATIONS))
        self._keys = {*self.synonyms, *self.subtypes, *self.hedges, *_parse_terms(diagnoses.NEUTRAL_PHRASES)}
        self._keys.update(self.benign_qualifiers, *self.qualifiers.values())

    def find_key(self, tokens: Sequence[str]) -> str | None:
        """Return the key of the term that `tokens` spell, in the singular or the plural."""
        key = _get_term_key(tokens)
        if key in self._keys:
            return key
        is_plural = len(tokens[-1]) > 1 and key.endswith("s")
        return key[:-1] if is_plural and key[:-1] in self._keys else None

    def iter_terms(self, tokens: Sequence[str]) -> Iterator[str]:
        """Yield the keys of the longest terms in `tokens`, left to right. An unlisted token is a term of its own."""
        start = 0
        while start < len(tokens):
            for end in range(min(len(tokens), start + _MAX_TERM_TOKENS), start, -1):
                if key := self.find_key(tokens[start:end]):
                    break
            yield key or tokens[start]
            start = end

    def get_diagnosis(self, term: str) -> Diagnosis | None:
        diagnosis = self.synonyms.get(term) or self.subtypes.get(term)
        return diagnosis or (self.synonyms["malignant"] if _MALIGNANT_WORD.fullmatch(term) else None)

    def get_lineage(self, diagnosis: Diagnosis) -> tuple[Diagnosis, ...]:
        """Return `diagnosis` and the wider diagnoses that it counts as, nearest first."""
        lineage = [diagnosis, *(self.synonyms[key] for key in _parse_terms(diagnosis.parents))]
        if diagnosis.malignancy is not Malignancy.UNKNOWN:
            lineage.append(self.synonyms[diagnosis.malignancy])
        return tuple(dict.fromkeys(lineage))


_load_vocabulary = functools.cache(_Vocabulary)


@dataclass(frozen=True)
class _ParsedName:
    malignancy: Malignancy = Malignancy.UNKNOWN
    lineage: tuple[Diagnosis, ...] = ()
    """The diagnoses that include this class, narrowest first."""
    qualifiers: frozenset[str] = frozenset()
    """The terms that make this class narrower than `lineage[0]`."""


@functools.lru_cache(maxsize=4096)
def _find_diagnosis(name: str) -> Diagnosis | None:
    """Return the diagnosis of which the whole of `name` is a synonym."""
    vocabulary = _load_vocabulary()
    tokens = _tokenize(name)
    if not tokens:
        return None
    key = vocabulary.find_key(tokens) or _get_term_key(tokens)
    return vocabulary.abbreviations.get(key) or vocabulary.synonyms.get(key)


@functools.lru_cache(maxsize=4096)
def _parse_name(name: str) -> _ParsedName:
    vocabulary = _load_vocabulary()
    if diagnosis := _find_diagnosis(name):
        return _ParsedName(diagnosis.malignancy, vocabulary.get_lineage(diagnosis))

    terms = list(vocabulary.iter_terms(_tokenize(name)))
    if terms and terms[0].isdecimal():  # an ordinal, as in the directory name "0_nevus"
        del terms[0]
    mentions = {index: diagnosis for index, term in enumerate(terms) if (diagnosis := vocabulary.get_diagnosis(term))}
    if not mentions or not vocabulary.hedges.isdisjoint(terms) or terms[-1] in ("-", "ve"):
        return _ParsedName()

    malignancy = mentions[min(mentions)].malignancy
    is_established = _is_malignant_phrase if malignancy is Malignancy.MALIGNANT else _is_unqualified_phrase
    if not is_established(terms, mentions):
        return _ParsedName()

    lineages = [vocabulary.get_lineage(each) for each in mentions.values() if each.malignancy is malignancy]
    lineage = max(lineages, key=len)
    # "SCC in situ, Bowen's disease" is its narrowest diagnosis. "BCC or SCC" is only what both have in common.
    if not _CONJUNCTIONS.isdisjoint(terms) or any(other[0] not in lineage for other in lineages):
        lineage = tuple(each for each in lineage if all(each in other for other in lineages))
    qualifiers = frozenset(term for term in terms if vocabulary.synonyms.get(term) not in lineage)
    return _ParsedName(malignancy, lineage, qualifiers)


def _is_malignant_phrase(terms: list[str], mentions: dict[int, Diagnosis]) -> bool:
    """Return whether `terms`, whose first diagnosis is malignant, describe a malignant lesion.

    `mentions` maps indices of `terms` to diagnoses. One that is not malignant must be subordinate to the first, as in
    "melanoma arising in a nevus", "melanoma, blue nevus-like" and "malignant glomus tumor".
    """
    first_index = min(mentions)
    if terms[first_index + 1 : first_index + 2] == ["like"]:
        return False
    other_index = next((index for index, each in mentions.items() if each.malignancy is not Malignancy.MALIGNANT), None)
    if other_index is None:
        return True
    between = terms[first_index + 1 : other_index]
    if not _ALTERNATIVES.isdisjoint(between):
        return False
    return (
        not _load_vocabulary().associations.isdisjoint(between)
        or terms[other_index + 1 : other_index + 2] in (["like"], ["type"])
        or (terms[first_index] == "malignant" and terms[other_index] != "benign" and _CONJUNCTIONS.isdisjoint(between))
    )


def _is_unqualified_phrase(terms: list[str], mentions: dict[int, Diagnosis]) -> bool:
    """Return whether all `mentions` agree on malignancy and, if they are benign, no other term casts doubt on that."""
    vocabulary = _load_vocabulary()
    malignancies = {diagnosis.malignancy for diagnosis in mentions.values()}
    if malignancies != {Malignancy.BENIGN}:
        return malignancies == {Malignancy.UNKNOWN}
    allowed = vocabulary.benign_qualifiers.union(*(vocabulary.qualifiers[each] for each in mentions.values()))
    return all(index in mentions or term in allowed for index, term in enumerate(terms))
