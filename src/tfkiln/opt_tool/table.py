"""Every pass flag of `tfkiln opt`."""

from tfkiln import tf_opt
from tfkiln.errors import Error, did_you_mean
from tfkiln.opt_tool.pipeline_flags import STAGES, pipeline_flags
from tfkiln.rewrite.flags import Flag


def all_flags() -> dict[str, Flag]:
    return {flag.name: flag for flag in (*pipeline_flags(), *tf_opt.FLAGS.values())}


def flags_in(group: str) -> list[Flag]:
    return [flag for flag in all_flags().values() if flag.group == group]


def flag_named(name: str) -> Flag:
    if name not in all_flags():
        hint = did_you_mean(name, [*all_flags(), *STAGES])
        raise Error(f"there is no pass or option -{name}.{hint} --list-passes lists the passes.")
    return all_flags()[name]
