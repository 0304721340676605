"""`onnxcl train`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

import onnxcl
from onnxcl.cli import options
from onnxcl.cli.options import option
from onnxcl.cli.terminal import INTERRUPTED, notify, show, show_json
from onnxcl.errors import check_the_path
from onnxcl.metadata import entries
from onnxcl.storage.writing import check_destination

Method = StrEnum("Method", ["sgd", "adam", "adamw", "rmsprop"])


def train(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="An .onnx, .keras or .h5 file.")],
    data: Annotated[Path, option("--data", "PATH", "A .npz file, IDX files, or a folder with a folder a class.")],
    output: Annotated[
        Path | None, option("--output -o", "FILE", "The .onnx or .keras file to write; else MODEL-trained.onnx.")
    ] = None,
    epochs: Annotated[int, option("--epochs", "N", "Passes over the data.", min=1)] = 10,
    batch_size: Annotated[int, option("--batch-size", "N", "Samples in a step.", min=1)] = 32,
    loss: Annotated[str | None, option("--loss", "NAME", "Else as compiled, or cross_entropy.")] = None,
    optimizer: Annotated[Method | None, typer.Option("--optimizer", help="Else as compiled, or adam.")] = None,
    learning_rate: Annotated[float | None, option("--learning-rate --lr", "RATE", "Else the optimizer's.")] = None,
    momentum: Annotated[float | None, option("--momentum", "M", "For sgd and rmsprop.")] = None,
    weight_decay: Annotated[float | None, option("--weight-decay", "D", "Decoupled, as in AdamW.")] = None,
    freeze: Annotated[
        list[str] | None, option("--freeze", "GLOB", "Weights, or Keras layers, to leave alone. Repeatable.")
    ] = None,
    trainable: Annotated[
        list[str] | None, option("--trainable", "GLOB", "Tensors of an ONNX file to train. Repeatable.")
    ] = None,
    validation_data: Annotated[Path | None, option("--validation-data", "PATH", "Read as --data is.")] = None,
    validation_split: Annotated[
        float | None, option("--validation-split", "FRACTION", "Set this share aside, at random; 0 for none.")
    ] = None,
    patience: Annotated[
        int | None, option("--patience", "N", "Stop after N epochs without a lower loss, and keep the best.", min=0)
    ] = None,
    preprocess: options.Preprocess = None,
    crop: options.Crop = None,
    image_size: Annotated[str | None, option("--image-size", "HEIGHT,WIDTH", "If the model leaves it open.")] = None,
    labels: Annotated[Path | None, option("--labels", "FILE", "The names of the classes, one a line.")] = None,
    checkpoint: Annotated[
        Path | None, option("--checkpoint", "FOLDER", "Keep the run here, and resume it from here.")
    ] = None,
    history: Annotated[Path | None, option("--history", "FILE", "The logs as JSON; else beside the output.")] = None,
    plot: Annotated[Path | None, option("--plot", "FILE", "The curves as .png or .svg; else beside it too.")] = None,
    seed: Annotated[int | None, option("--seed", "N", "Makes the run repeat exactly.", min=0)] = None,
    device: options.Device = None,
    precision: options.Precision = options.Arithmetic.fp32,
    as_json: options.Json = False,
) -> None:
    """Train a model. After an interruption, the same command goes on from where it was."""
    from onnxcl.converters import needs_conversion
    from onnxcl.converters.keras.archive import read_metadata
    from onnxcl.converters.settings import current_settings
    from onnxcl.training.checkpoint import locate
    from onnxcl.training.fit.display import describe
    from onnxcl.training.keras.files import save_model

    output = output or Path(f"{model.stem}-trained.onnx")
    history, plot = history or output.with_suffix(".history.json"), plot or output.with_suffix(".history.png")
    _check_destinations(model, output, history, plot)
    size, is_keras = options.parse_image_size(image_size), needs_conversion(model)
    if not data.exists():
        raise onnxcl.InputError(f"There is no '{data}'. {check_the_path()}")
    if is_keras:
        notify(f"Loading {model.name} ...")
    else:
        current_settings().check("onnx")
    # A compiled Keras file keeps its own optimizer, with its state, unless another is asked for.
    keeps_own = is_keras and optimizer is None and momentum is None and weight_decay is None
    trainer = onnxcl.Trainer(
        model,
        device,
        precision.value,
        seed,
        loss=loss or (None if is_keras else "cross_entropy"),
        optimizer=None if keeps_own else _optimizer(optimizer or Method.adam, momentum, weight_decay),
        frozen=freeze or (),
        trainable=trainable or (),
    )
    inherited = read_metadata(model)
    if learning_rate is not None:
        trainer.learning_rate = learning_rate
    dataset = onnxcl.load_dataset(
        data,
        trainer,
        preprocess=preprocess.value if preprocess else None,
        crop=crop,
        image_size=size,
        classes=labels,
        validation_data=validation_data,
        validation_split=validation_split,
    )
    for notice in dataset.notices:
        notify(notice)
    monitor = "val_loss" if dataset.validation else "loss"
    stopping = onnxcl.EarlyStopping(monitor, patience=patience or 0, verbose=1, restore_best_weights=True)
    kept = checkpoint or output.with_suffix(".checkpoint.safetensors")
    notify(f"Training on {trainer.device.name}.")
    try:
        logs = trainer.fit(
            dataset.x,
            dataset.y,
            batch_size,
            epochs,
            callbacks=[] if patience is None else [stopping],
            validation_data=dataset.validation,
            checkpoint=kept,
        )
    except KeyboardInterrupt:
        notify(f"Interrupted. Run the same command again to go on from '{locate(kept)}'.")
        raise typer.Exit(INTERRUPTED) from None
    if output.suffix == ".keras":
        save_model(trainer.keras_model, output, inherited | entries(dataset.classes, dataset.preprocess))
    else:
        trainer.export(output, classes=dataset.classes, preprocess=dataset.preprocess)
    logs.save(history)
    logs.plot(plot, model.stem)
    if checkpoint is None:  # it was only there for an interruption, and would stand in the way of the next run
        kept.unlink(missing_ok=True)
    kept_epoch = logs.epoch[-1] if stopping.best_weights is None else stopping.best_epoch
    final = logs.logs[logs.epoch.index(kept_epoch)]
    if as_json:
        files = {"model": str(output), "history": str(history), "plot": str(plot)}
        show_json({**files, "epochs": len(logs.epoch), "metrics": final, "device": trainer.device.name})
    else:
        show(f"{describe(final)}\nWrote {output}, {history} and {plot}.")


def _optimizer(method: Method, momentum: float | None, weight_decay: float | None) -> Any:
    if momentum is not None and method not in (Method.sgd, Method.rmsprop):
        raise onnxcl.InputError(f"{method.value} takes no --momentum. Add --optimizer sgd, or leave it out.")
    kind = {"sgd": onnxcl.SGD, "adam": onnxcl.Adam, "adamw": onnxcl.AdamW, "rmsprop": onnxcl.RMSprop}[method.value]
    given = {"momentum": momentum, "weight_decay": weight_decay}
    return kind(**{name: value for name, value in given.items() if value is not None})


def _check_destinations(model: Path, output: Path, history: Path, plot: Path) -> None:
    """Refuse a file that cannot be written now, and not after the hours of training."""
    from onnxcl.converters import needs_conversion
    from onnxcl.training.fit.plot import SUFFIXES

    models = (".onnx", ".keras") if needs_conversion(model) else (".onnx",)
    for path, suffixes in ((output, models), (history, (".json",)), (plot, SUFFIXES)):
        suffix = path.suffix.lower()
        if suffix not in suffixes or (suffix == ".keras" and path.suffix != suffix):  # Keras insists on lower case
            raise onnxcl.InputError(f"Cannot write '{path}'. Name a {' or '.join(suffixes)} file.")
        check_destination(path, make_folder=True)
    if output.exists() and model.exists() and output.samefile(model):
        raise onnxcl.InputError(f"The output would replace the model '{model}'. Name another file.")
