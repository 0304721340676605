"""Choosing the weights to train, from what the file says and from the user's patterns."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from onnxcl.errors import InputError, ModelError, abridged, listing
from onnxcl.training.onnx.roles import Role, Survey

_MOST_LISTED = 40


def choose_trainable(found: Survey, trainable: Sequence[str], frozen: Sequence[str]) -> list[str]:
    """The names of the tensors to train. Raises an Error unless the file and the patterns together decide them."""
    weights, undecided = found.having(Role.WEIGHT), found.having(Role.OPEN)
    # A mask or a buffer answers to its full name only, so that no wildcard takes it by accident.
    eligible = {*weights, *undecided} - found.patterned
    named = {name for pattern in trainable for name in _matches(found, pattern) if name in eligible or name == pattern}
    left_alone = {name for pattern in frozen for name in _matches(found, pattern)}
    is_whole_list = not named.isdisjoint(weights)  # naming only open tensors adds them to all the weights
    chosen = (named if is_whole_list else named.union(weights)) - left_alone
    for damage in found.damage:
        is_harmless = damage.tensors and left_alone.issuperset(damage.tensors)
        if not is_whole_list and not is_harmless:
            raise ModelError(
                f"The file would not train as the model that it came from: {damage.what}. {damage.remedy} To train "
                'it as it is, name what to train: trainable="head.*" or "*" (--trainable \'head.*\').'
            )
    for pattern in trainable:
        if named.isdisjoint(_matches(found, pattern)):
            raise _no_match(pattern, [*weights, *undecided])
    for pattern in frozen:
        if not _matches(found, pattern) and not any(_fits(name, pattern) for name in found.vanished):
            raise _no_match(pattern, [*weights, *undecided])
    to_ask = [name for name in undecided if name not in left_alone]
    if to_ask and not trainable:
        raise InputError(
            f"The file does not say whether these tensors are weights or constants: {abridged(to_ask, _MOST_LISTED)}. "
            "Name those to train as well in trainable= (--trainable), or those to leave alone in frozen= (--freeze). "
            "Both take globs."
        )
    if not (weights or named):
        raise ModelError(
            "The model has no float32 weights to train. Export it again, unquantised and in float32, or give their "
            "full names in trainable= (--trainable)."
        )
    return [name for name in found.roles if name in chosen]


def _matches(found: Survey, pattern: str) -> list[str]:
    return [name for name in found.roles if any(_fits(x, pattern) for x in (name, *found.aliases.get(name, ())))]


def _fits(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def _no_match(pattern: str, names: Sequence[str]) -> InputError:
    return InputError(f"No weights match {pattern!r}. They have names such as {listing(names[:3])}.")
