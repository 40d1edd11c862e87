"""Logging figures and tables, in the format that each logger supports."""

import csv
import html
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path

from lightning import Trainer
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger, WandbLogger
lazy from matplotlib.image import imread

from inrole.utils.atomic_io import write_atomically
lazy from inrole.evaluation.figures import Figure


def log_figure(trainer: Trainer, name: str, figure: Figure) -> None:
    """Log an image to wandb and TensorBoard, and a PNG file for `CSVLogger`.

    Args:
        trainer: Its loggers receive the figure, on rank zero.
        name: The key in the logs.
        figure: The figure to render.
    """
    if not trainer.is_global_zero:
        return
    for logger in trainer.loggers:
        png = figure.render_image("png")
        pixels = (imread(BytesIO(png))[..., :3] * 255).round().astype("uint8")
        if isinstance(logger, WandbLogger):
            logger.log_image(name, [pixels], trainer.global_step)
        elif isinstance(logger, TensorBoardLogger):
            logger.experiment.add_image(name, pixels, trainer.global_step, dataformats="HWC")
        elif isinstance(logger, CSVLogger):
            with write_atomically(_get_media_path(logger, name, trainer.global_step, "png")) as path:
                path.write_bytes(png)


def log_table(trainer: Trainer, name: str, rows: Sequence[Sequence[str]]) -> None:
    """Log a table to wandb and TensorBoard, and a CSV file for `CSVLogger`.

    Args:
        trainer: Its loggers receive the table, on rank zero.
        name: The key in the logs.
        rows: The header, then the rows.
    """
    if not trainer.is_global_zero:
        return
    for logger in trainer.loggers:
        if isinstance(logger, WandbLogger):
            logger.log_table(name, list(rows[0]), [list(row) for row in rows[1:]], step=trainer.global_step)
        elif isinstance(logger, TensorBoardLogger):
            # Markdown leaves a block of HTML alone, so no reply can become a link or an image that is fetched.
            cells = ("".join(f"<td>{html.escape(cell)}</td>" for cell in row) for row in rows)
            table = "".join(f"<tr>{row}</tr>" for row in cells).replace("\n", "<br>")
            logger.experiment.add_text(name, f"<table>{table}</table>", trainer.global_step)
        elif isinstance(logger, CSVLogger):
            destination = _get_media_path(logger, name, trainer.global_step, "csv")
            with write_atomically(destination) as path, path.open("w", encoding="utf-8-sig", newline="") as file:
                csv.writer(file, quoting=csv.QUOTE_ALL).writerows(map(_escape_formula, row) for row in rows)


def _escape_formula(cell: str) -> str:
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _get_media_path(logger: CSVLogger, name: str, step: int, suffix: str) -> Path:
    return Path(logger.log_dir) / "media" / f"{name.replace('/', '-')}-{step}.{suffix}"
