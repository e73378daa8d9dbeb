"""Command lines for tests, in which a case overrides its fixture's flags. The commands refuse a repeated one."""

REPEATABLE = ("--stop", "--allow-origin")


def overridden(*arguments):
    """The arguments as strings. Of a flag that is given twice, only the last is kept."""
    groups = {}
    group = groups["the command"] = []
    for place, argument in enumerate(map(str, arguments)):
        if argument.startswith("--"):
            name = argument.partition("=")[0].replace("--no-", "--")
            group = groups[place if name in REPEATABLE else name] = []
        group.append(argument)
    return [argument for group in groups.values() for argument in group]
