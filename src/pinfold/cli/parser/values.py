"""Turns the words of a command line into the checked values that its command is called with."""

import re

from pinfold.cli.parser.grammar import REQUIRED, Parameter
from pinfold.cli.parser.words import Words, bad_usage
from pinfold.model.errors import InvalidRequestError


def values_of(words: Words) -> dict[str, object]:
    """Return a value for each parameter, by name. Of a flag that is no list, the last one wins."""
    command, given, left = words.command, dict(words.flags), words.positionals
    if words.unfinished:
        raise bad_usage(command, f"The option {words.unfinished.label} needs a value.")
    for index, each in enumerate(command.arguments, 1):
        count = max(len(left) - len(command.arguments[index:]), 0) if each.is_list else 1
        given[each], left = left[:count], left[count:]
    if left:
        raise bad_usage(command, f"There are too many arguments: {' '.join(left)}.")
    values: dict[str, object] = {}
    for each in command.parameters:
        if not (texts := given.get(each)):
            if each.default is REQUIRED:
                raise bad_usage(command, f"{each.label} is required.")
            values[each.name] = each.default
            continue
        try:
            converted = [_convert(each, text) for text in (texts if each.is_list else texts[-1:])]
        except InvalidRequestError as error:
            raise bad_usage(command, f"{each.label}: {error.message}") from None
        values[each.name] = converted if each.is_list else converted[0]
    return values


def _convert(parameter: Parameter, text: str) -> object:
    if parameter.kind is bool:
        return text != parameter.declared.opposite
    if parameter.kind is not str:
        return _number(parameter, text)
    if parameter.choices and text not in parameter.choices:
        raise InvalidRequestError(f"{text!r} is not one of {', '.join(parameter.choices)}.")
    if parameter.declared.check:
        parameter.declared.check(text)
    return text


def _number(parameter: Parameter, text: str) -> float:
    is_whole, least, most = parameter.kind is int, parameter.declared.min, parameter.declared.max
    try:
        number = int(re.sub(r"\.0+$", "", text)) if is_whole else float(text)
    except ValueError:
        raise InvalidRequestError(f"{text!r} is not a {'whole ' * is_whole}number.") from None
    if least is not None and number < least:
        raise InvalidRequestError(f"It must be at least {least}.")
    if most is not None and number > most:
        raise InvalidRequestError(f"It must be at most {most}.")
    return number
