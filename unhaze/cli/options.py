"""Parameters that several commands share, and the expansion of option groups into flags."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, get_args, get_origin

from typer import Argument, Option

from unhaze import options
from unhaze.options import OPTION_GROUPS, build_option_group, list_options

Sources = Annotated[list[str], Argument(metavar="SOURCE", help="Files, directories or URIs.")]
Destination = Annotated[str, Option("--out", "-o", metavar="DEST", help="The directory to write to.")]
Verbose = Annotated[bool, Option("--verbose", help="Show Ray's and MLflow's logs.")]
Overwrite = Annotated[
    bool,
    Option("--overwrite", help="Also replace files that unhaze did not write, or that were edited since."),
]
Model = Annotated[
    str, Option(help="A name from `unhaze models`, a model's directory or URI, or an MLflow models:/ name.")
]
ModelOverrides = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change the model's config, as for an ablation. Repeatable."),
]


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Give `command` one flag for each option of each parameter that is annotated with an option group.

    `Annotated[FileOptions, "max_pixels"]` offers only the options that it names.
    """
    parameters, groups = [], {}
    for parameter in inspect.signature(command).parameters.values():
        annotation = parameter.annotation
        group, *names = get_args(annotation) if get_origin(annotation) is Annotated else [annotation]
        if group not in OPTION_GROUPS:
            parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))
            continue
        selected = [option for option in list_options(group) if not names or option.name in names]
        parameters += map(_build_parameter, selected)
        groups[parameter.name] = group, [option.name for option in selected]

    @functools.wraps(command)
    def run_command(**arguments: Any) -> None:
        built_groups = {
            parameter_name: build_option_group(group, {name: arguments.pop(name) for name in names})
            for parameter_name, (group, names) in groups.items()
        }
        command(**arguments, **built_groups)

    # Typer reads both.
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command


def _build_parameter(option: options.Option) -> inspect.Parameter:
    flag = Option(f"--{option.name.replace('_', '-')}", help=option.spec.help)
    return inspect.Parameter(
        option.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=option.default,
        annotation=Annotated[option.type, flag],
    )
