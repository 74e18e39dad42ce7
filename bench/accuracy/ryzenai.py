"""The Ryzen AI presets beside AMD Quark's, on one float ONNX file and the same 32 images.

    python -m bench.accuracy.ryzenai --quark QUARK_VENV/bin/python --work FOLDER

Quark pins an older `onnx`, so it runs in an environment of its own. Its files stay in FOLDER and
are used again. All files run on ONNX Runtime's CPU provider without graph optimizations, which
computes each Q/DQ op as written: no int8 kernel saturates, and no scale is merged away.
"""

import argparse
import subprocess
import time
from pathlib import Path

import numpy as np
import onnxruntime
import timm
import torch

import qfx
from bench import data
from bench.accuracy import npu_rules

PRESETS = {
    "ryzenai": "XINT8",
    "ryzenai-int8": "INT8_CNN_DEFAULT",
    "ryzenai-int16": "INT16_CNN_DEFAULT",
}


def logits(path: Path, images: torch.Tensor) -> torch.Tensor:
    kept = path.with_suffix(f".logits{len(images)}.npy")
    if not kept.exists() or kept.stat().st_mtime < path.stat().st_mtime:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        name = session.get_inputs()[0].name
        np.save(
            kept, np.concatenate([session.run(None, {name: x[None]})[0] for x in images.numpy()])
        )
    return torch.from_numpy(np.load(kept)).double()


def run_quark(python: str, preset: str, work: Path, *options: str) -> tuple[Path, float]:
    result, seconds = work / f"{preset}.onnx", work / f"{preset}.seconds"
    if not seconds.exists():
        script = Path(__file__).with_name("ryzenai_quark.py").resolve()
        command = [python, script, preset, "float.onnx", "calibration.npy", result.name, *options]
        done = subprocess.run(command, cwd=work, check=True, stdout=subprocess.PIPE, text=True)
        seconds.write_text(done.stdout.split()[-1])
    return result, float(seconds.read_text())


def run_qfx(target: str, effort: int, work: Path) -> tuple[Path, float]:
    result, start = work / f"{target}-{effort}.onnx", time.process_time()
    batches = torch.from_numpy(np.load(work / "calibration.npy")).split(4)
    qfx.export(qfx.quantize(work / "float.onnx", batches, target=target, effort=effort), result)
    return result, time.process_time() - start


def same_scales(ours: Path, theirs: Path) -> str:
    """How many layers have the same scale on their weight, and on their input."""

    def positions(path: Path) -> np.ndarray:
        file = npu_rules.File(str(path))
        layers = [node for node in file.nodes if node.op_type in npu_rules.LAYERS]
        # Tools order parallel branches differently, and a layer's size tells those apart.
        layers.sort(key=lambda n: sorted(file.constants[file.makers[n.input[1]].input[0]].shape))
        return np.array([[file.before(name) for name in node.input[:2]] for node in layers])

    same = np.isclose(positions(ours), positions(theirs), rtol=0, atol=1e-3)
    return (
        f"scales as Quark's: {same[:, 1].sum()} weights, {same[:, 0].sum()} inputs of {len(same)}"
    )


def compare_scales(python: str, targets: list[str], work: Path) -> None:
    """On a small ResNet, without equalization, which the two tools do differently."""
    work.mkdir(parents=True, exist_ok=True)
    images = data.images("calibration", step=12)[0][:8, :, ::4, ::4]
    np.save(work / "calibration.npy", images.numpy())
    torch.manual_seed(0)
    model = timm.create_model("resnet18", zero_init_last=False)
    with torch.no_grad():
        model(images)  # In training mode, which gives the batch norms statistics.
    torch.onnx.export(model.eval(), (images[:1],), work / "float.onnx", dynamo=False)
    for target in targets:
        theirs, _ = run_quark(python, PRESETS[target], work, "no-equalization")
        print(f"{target:14}", same_scales(run_qfx(target, 0, work)[0], theirs), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quark", required=True, help="a Python that has amd-quark")
    parser.add_argument("--work", required=True, type=Path, help="one folder for each model")
    parser.add_argument("--model", default="resnet50.a1_in1k")
    parser.add_argument("--targets", nargs="*", default=list(PRESETS), choices=list(PRESETS))
    parser.add_argument("--efforts", nargs="*", type=int, default=[0, 1, 2])
    parser.add_argument("--step", type=int, default=1, help="evaluate on every nth image")
    parser.add_argument("--scales", action="store_true", help="compare scales, not accuracy")
    args = parser.parse_args()
    if args.scales:
        compare_scales(args.quark, args.targets, args.work / "scales")
        return
    work, source = args.work, args.work / "float.onnx"
    if not source.exists():
        work.mkdir(parents=True, exist_ok=True)
        calibration = data.images("calibration", step=3)[0][:32]
        np.save(work / "calibration.npy", calibration.numpy())
        model = timm.create_model(args.model, pretrained=True).eval()
        torch.onnx.export(model, (calibration[:1],), source, dynamo=False, opset_version=17)
    images, labels = data.images("eval", step=args.step)
    exact = logits(source, images)

    def show(name: str, path: Path, seconds: float, *remarks: str) -> None:
        found = logits(path, images)
        sqnr = 10 * torch.log10(exact.square().sum() / (found - exact).square().sum())
        top1, agreement = (
            100 * (found.argmax(1) == y).double().mean() for y in (labels, exact.argmax(1))
        )
        figures = f"{sqnr:5.1f} dB  top-1 {top1:5.1f}  agreement {agreement:5.1f}"
        print(f"{name:26} {figures}  {seconds:4.0f} CPU s", *remarks, sep="  ", flush=True)

    def rules(target: str, path: Path) -> list[str]:
        if target != "ryzenai":
            return []
        checked, broken = npu_rules.check(str(path))
        return [f"{len(broken)} of {checked.total()} NPU checks fail", *broken]

    show("float", source, 0)
    for target in args.targets:
        theirs, seconds = run_quark(args.quark, PRESETS[target], work)
        show(f"Quark {PRESETS[target]}", theirs, seconds, *rules(target, theirs))
        for effort in args.efforts:
            ours, seconds = run_qfx(target, effort, work)
            show(f"{target}, effort {effort}", ours, seconds, *rules(target, ours))


if __name__ == "__main__":
    main()
