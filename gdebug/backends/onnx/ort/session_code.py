"""Code that builds an ONNX Runtime session as a worker does, without gdebug."""

from collections.abc import Sequence

from gdebug.backends.onnx.ort.worker.settings import LEVELS, ORDERS, SessionSettings


def provider_options(settings: SessionSettings) -> dict[str, str]:
    kind, _, card = settings.device.partition(":")
    return ({"device_id": card or "0"} if kind == "cuda" else {}) | dict(settings.provider_options)


def plugin_code(kind: str) -> list[str]:
    """Statements that set `provider` and `hardware` to those of a provider that is a plugin."""
    return [
        f"import onnxruntime_ep_{kind} as plugin",
        f"ort.register_execution_provider_library({kind!r}, plugin.get_library_path())",
        "provider = plugin.get_ep_name()",
        "hardware = [device for device in ort.get_ep_devices() if device.ep_name == provider][:1]",
    ]


def session_code(
    model: str, settings: SessionSettings, provider: str | None, libraries: Sequence[str]
) -> list[str]:
    """`model` is an expression. `provider` is the device's full name, or None for a plugin."""
    options = [f"options.register_custom_ops_library({path!r})" for path in libraries]
    if settings.level != "all":
        level = f"ort.GraphOptimizationLevel.{LEVELS[settings.level]}"
        options += [f"options.graph_optimization_level = {level}"]
    if settings.order != "default":
        options += [f"options.execution_order = ort.ExecutionOrder.{ORDERS[settings.order]}"]
    arguments, own = [model], provider_options(settings)
    if provider is None:
        options += plugin_code(settings.device)
        options += [f"options.add_provider_for_devices(hardware, {own!r})"]
    elif settings.device != "cpu":
        arguments += [f"providers={[(provider, own)]}"]
    if options:
        options.insert(0, "options = ort.SessionOptions()")
        arguments.insert(1, "options")
    if settings.disabled:
        arguments += [f"disabled_optimizers={list(settings.disabled)}"]
    building = f"session = ort.InferenceSession({', '.join(arguments)})"
    return ["import onnxruntime as ort", *options, building]
