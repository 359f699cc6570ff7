"""What a user should know of a precision setting before it has run."""

from gdebug.backends.onnx.options import Calibration, InferenceOptions
from gdebug.graph.model import Graph, Node, Trait
from gdebug.tables import counted


def uncalibrated(options: InferenceOptions) -> str:
    calibration = options.calibration
    if options.precision != "int8-static" or calibration is None or not calibration.is_stand_in:
        return ""
    what = "generated inputs" if calibration.label == Calibration.GENERATED else calibration.label
    return (
        f"Static quantization has no calibration samples, so its ranges come from {what} alone, "
        "and other inputs will be clipped. Give samples of your data as calibration=."
    )


def notices(graph: Graph, options: InferenceOptions, is_folded: bool) -> list[str]:
    """`is_folded`: an earlier stage folds constants and inlines functions, by default."""
    precision, calibration = options.precision, options.calibration
    if precision is None:
        return ["block= has no effect until precision= is set."] if options.block else []
    found = [uncalibrated(options)]
    present = {node.op for node in graph.walk()} | ({"Gemm", "MatMul"} if is_folded else set())
    present |= {"MatMul"} if "Gemm" in present and precision != "int8-static" else set()
    if options.applies("quantize_ops") and not present.intersection(
        options.quantize_ops or present
    ):
        found.append("The model has none of the op types in quantize_ops=.")
    if idle := options.idle_settings():
        found.append(f'precision="{precision}" does not use {", ".join(f"{n}=" for n in idle)}.')
    if precision == "int8-static" and calibration:
        found.append("" if calibration.samples else calibration.lost)
        if calibration.label.startswith("the first"):
            found.append(f"Calibration takes only {calibration}.")
    if any(node.traits & (Trait.QUANTIZES | Trait.DEQUANTIZES) for node in graph.walk()):
        found.append(f"The model is quantized already. Only its float32 nodes go to {precision}.")
    elif precision != "int4" and all(v.dtype != "float32" for v in graph.values.values()):
        found.append(f"The model has no float32 values to take to {precision}.")
    elif precision in ("int8", "int4"):
        found.append(_unreached_weights(graph, precision, is_folded))
    calls = sum("function" in node.subgraphs for node in graph.walk())
    if calls and not is_folded:
        found.append(
            f"{counted(calls, 'call')} of local functions will stay in float32, unless "
            'passes.enable("onnxscript") inlines them.'
        )
    if precision == "int8-static" and any(set(n.subgraphs) - {"function"} for n in graph.nodes):
        found.append("Static quantization leaves the bodies of If, Loop and Scan in float32.")
    norms = (node for node in graph.nodes if node.op == "BatchNormalization")
    makers = (graph.producers.get(node.inputs[0]) for node in norms)
    if precision == "int8-static" and not is_folded and any(m and m.op == "Conv" for m in makers):
        found.append(
            "A BatchNormalization behind a Conv is quantized apart, which costs time and accuracy, "
            'unless passes.enable("onnxscript") folds it in.'
        )
    return list(filter(None, found))


def _unreached_weights(graph: Graph, precision: str, is_folded: bool) -> str:
    ops = ("MatMul", "Gemm", *(("Conv", "LSTM", "Attention") if precision == "int8" else ()))

    def has_weight(node: Node) -> bool:
        return node.op in ops and node.inputs[1] in graph.constants

    products = list(filter(has_weight, graph.nodes))
    if not products and not any(node.subgraphs for node in graph.nodes):
        return f"The model has no {', '.join(ops)} with weights, which {precision} is for."
    behind = sum(node.inputs[1] in graph.producers for node in products)
    if is_folded or not behind:
        return ""
    return (
        f"{behind:,} of {counted(len(products), 'product')} get their weights from other nodes, "
        'and will stay in float32 unless passes.enable("onnxscript") folds those.'
    )
