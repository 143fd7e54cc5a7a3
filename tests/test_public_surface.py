"""What users write programs against is kept for good: public_surface.txt may only grow."""

import contextlib
import inspect
import io
import re
from pathlib import Path

import dstrain
from dstrain import cli

FROZEN = Path(__file__).with_name("public_surface.txt")


def public_things():
    for name in dstrain.__all__:
        yield name, (thing := getattr(dstrain, name))
        for member, value in vars(thing).items() if inspect.isclass(thing) else ():
            if not member.startswith("_") and isinstance(value, property | type(public_things)):
                yield f"{name}.{member}", value


def surface():
    for name, thing in public_things():
        yield name
        if isinstance(thing, property) or thing in (
            dstrain.UserError,
            dstrain.Callback,
            dstrain.RunConfig,
        ):
            continue
        for place, one in enumerate(inspect.signature(thing).parameters.values()):
            is_positional = one.kind <= one.POSITIONAL_OR_KEYWORD
            yield f"{name}({f'{place}: ' * is_positional}{one.replace(annotation=one.empty)})"
    for command in cli._COMMANDS:
        with contextlib.redirect_stdout(text := io.StringIO()), contextlib.suppress(SystemExit):
            cli.main([command, "--help"])
        flags = set(re.findall(r"(?:^  |, )(--\w+)", text.getvalue(), re.MULTILINE))
        shared = {f"--{option}" for option in dstrain.RunConfig.model_fields}
        yield from (
            f"dstrain {command} {flag}"
            for flag in flags - (shared if command != "train" else set())
        )


def test_the_names_signatures_and_flags_are_as_frozen():
    assert sorted(set(surface())) == FROZEN.read_text().splitlines()


def test_every_public_name_is_documented_and_typed():
    assert [name for name, thing in public_things() if not thing.__doc__] == []
    assert Path(dstrain.__file__).with_name("py.typed").exists()
