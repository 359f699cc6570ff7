"""The compiler's switches: their names and stages, and the options that do the same."""

import textwrap
from collections.abc import Collection, Mapping
from typing import Any

from gdebug.backend.capabilities import Rung
from gdebug.backend.optimized import PassInfo, StageInfo
from gdebug.backends.compile.messages import Switch
from gdebug.tables import quoted_few

DECOMPOSE, LOWER, FUSE = "decompose:", "lower:", "fuse:"
PATTERNS, FUSIONS, VECTORIZE = "pattern_matcher", "fuse_kernels", "vectorize"
DRAWS = "inductor_random"
STAGES = ("decomposition", "pass", "lowering", "fusion", "codegen")
BY_OPTION: Mapping[str, tuple[str, str, Mapping[str, Any]]] = {
    DRAWS: (
        "decomposition",
        "Draws random numbers inside kernels, and so other ones than eager mode.",
        {"fallback_random": True},
    ),
    PATTERNS: ("pass", "Replaces known patterns of ops.", {"pattern_matcher": False}),
    "layout_optimization": (
        "lowering",
        "Runs convolutions in channels-last.",
        {"layout_optimization": False},
    ),
    FUSIONS: ("fusion", "Merges loops that share data.", {"max_fusion_size": 1}),
    VECTORIZE: ("codegen", "Uses vector instructions in C++ kernels.", {"cpp.simdlen": 1}),
    "inplace_buffers": (
        "codegen",
        "Lets a kernel write its result over its input.",
        {"inplace_buffers": False},
    ),
    "allow_buffer_reuse": (
        "codegen",
        "Gives a freed buffer to a later result of the same size.",
        {"allow_buffer_reuse": False},
    ),
}
"""switch → its stage, what it does, and the options that switch it off"""
REQUIRED = (
    "stable_sort",
    "fix_auto_functionalized_dtype_views",
    "decompose_triton_kernel_wrapper_functional",
    "decompose_auto_functionalized",
    "decompose_scan_to_while_loop",
    "decompose_map_to_while_loop",
)
"""Passes without which the graph cannot be lowered."""
_NO_OPTION = "torch.compile has no option for this one alone."


def options_without(names: Collection[str]) -> dict[str, Any]:
    """For those of the switches that are options."""
    chosen = (BY_OPTION[name][2] for name in names if name in BY_OPTION)
    return {key: value for options in chosen for key, value in options.items()}


def _info(name: str, switch: Switch) -> PassInfo:
    op = name.partition(":")[2]
    match switch.kind:
        case "decomposition":
            return PassInfo(name, "decomposition", f"Spells {op} out in simpler ops. {_NO_OPTION}")
        case "lowering":
            about = f"Generates code for {op}. Off, ATen's own kernel runs. {_NO_OPTION}"
            return PassInfo(name, "lowering", about)
        case "fusion":
            about = f"Computes {op.replace('+', ' and ')} in one loop. {_NO_OPTION}"
            return PassInfo(name, "fusion", about, inside=FUSIONS)
        case "pattern":
            return PassInfo(name, "pass", f"A family of patterns. {_NO_OPTION}", inside=PATTERNS)
        case "option":
            stage, about, options = BY_OPTION[name]
            return PassInfo(name, stage, f"{about} Off: options={options!r}")
    if name in REQUIRED:
        return PassInfo(name, "pass", "An FX pass that lowering needs.", required=True)
    return PassInfo(name, "pass", f"An FX pass. Off: options={ {'disabled_passes': name}!r}")


def stages_of(switches: Mapping[str, Switch]) -> list[StageInfo]:
    infos = [_info(name, switch) for name, switch in switches.items()]
    return [StageInfo(name, tuple(i for i in infos if i.stage == name)) for name in STAGES]


def workaround(names: Collection[str], switches: Mapping[str, Switch], given: Any) -> str:
    """Code that compiles without these, with a comment on each that no option stands for."""
    given = dict(given)
    arguments = {name: given.pop(name) for name in ("dynamic", "fullgraph") if name in given}
    mode, options, remarks = given.pop("mode", None), options_without(names), []
    for name in names:
        holder = _info(name, switches[name]).inside
        if holder:
            options |= options_without([holder])
            remarks.append(f"No option switches off {name} alone, so all of {holder} is off.")
        elif switches[name].kind in ("pass", "early pass"):
            before = options.get("disabled_passes") or given.get("disabled_passes")
            options["disabled_passes"] = f"{before},{name}" if before else name
        elif switches[name].kind != "option":
            nodes = list(dict.fromkeys(node for place in switches[name].places for node in place))
            line = f"the line of {quoted_few(nodes)}" if nodes else "the line"
            remarks.append(
                f"torch.compile has no option that switches off {name}. Move {line} into a "
                "function under @torch.compiler.disable."
            )
    if mode and options:
        remarks.append(f"options= excludes mode={mode!r}, so add the options of that mode.")
    listed = "".join(f", {name}={value!r}" for name, value in arguments.items())
    pairs = (f"{n!r}: {getattr(it, '__name__', repr(it))}" for n, it in (given | options).items())
    code = [f"torch.compile(model{listed}, options={{{', '.join(pairs)}}})"] if options else []
    comments = (textwrap.indent(textwrap.fill(remark, 86), "# ") for remark in remarks)
    return "\n".join([*comments, *code])


def early(disabled: Collection[str], switches: Mapping[str, Switch]) -> frozenset[str]:
    """Those that act before there is an ATen graph, so that the model has to be traced again."""
    kinds = ("decomposition", "early pass")
    found = {name for name in disabled if name in switches and switches[name].kind in kinds}
    found |= {DRAWS}.intersection(disabled)
    has_acted = any(it.kind == "early pass" and it.effect for it in switches.values())
    return frozenset(found | ({PATTERNS} if has_acted and PATTERNS in disabled else set()))


def rungs(switches: Mapping[str, Switch]) -> list[Rung]:
    """An illegal fusion is wrong in scalar code too, so vectorization is tried before it. The
    ATen graphs of a training step, or of symbolic sizes, have been through some passes already."""

    def named(*kinds: str) -> tuple[str, ...]:
        return tuple(n for n, it in switches.items() if it.kind in kinds and n not in REQUIRED)

    def acting(*names: str) -> tuple[str, ...]:
        return tuple(name for name in names if name in switches and switches[name].effect)

    passes, lowerings = named("pass", "pattern"), named("lowering")
    before = (*acting(*named("early pass")), *named("decomposition"), *passes)
    return [
        Rung("decomposition", before, STAGES[:1], "aten"),
        Rung("pass", passes, STAGES[:2], "post_grad"),
        Rung("codegen", acting(VECTORIZE), narrowing=lowerings),
        Rung("fusion", named("fusion")),
        Rung("fusion", acting(FUSIONS)),
        Rung("codegen", acting("allow_buffer_reuse", "inplace_buffers")),
        Rung("lowering", (*lowerings, *acting("layout_optimization"))),
        Rung("decomposition", acting(DRAWS)),
    ]
