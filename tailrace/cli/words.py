"""A command's positional arguments, where a flag may stand in for one: `batch MODEL IN` or `batch --model M -i IN`."""

import argparse


def add_word(parser: argparse.ArgumentParser, name: str, metavar: str, help_text: str, *flags: str) -> None:
    # With nargs="?" argparse would take it as left out as soon as it met a flag.
    parser.add_argument(name, metavar=metavar, help=help_text).required = False
    if flags:
        parser.add_argument(*flags, dest=f"{name}_flag", metavar=metavar, help=f"the same as {metavar}")
    parser.set_defaults(words=(parser.get_default("words") or {}) | {name: metavar})


def place_words(arguments: argparse.Namespace) -> None:
    """argparse fills them from the left, so those after one that came as a flag have landed too early."""
    names: dict[str, str] = getattr(arguments, "words", {})
    typed = [word for name in names if (word := getattr(arguments, name)) is not None]
    flagged = [metavar for name, metavar in names.items() if getattr(arguments, f"{name}_flag", None) is not None]
    for name, metavar in names.items():
        as_flag = getattr(arguments, f"{name}_flag", None)
        is_repeated = typed[:1] == [as_flag]
        setattr(arguments, name, typed.pop(0) if typed and (as_flag is None or is_repeated) else as_flag)
        if getattr(arguments, name) is None and name != "model":  # a file or a variable may name that one
            arguments.parser.error(f"the following arguments are required: {metavar}")
    if typed:
        arguments.parser.error(f"too many arguments: {' '.join(typed)}; a flag gives {' and '.join(flagged)} already")
