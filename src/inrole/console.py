"""Suppressing irrelevant console output from libraries."""

import logging
import warnings

import transformers


def quiet_libraries() -> None:
    """Hide promotional tips, weight-loading progress bars, and warnings that do not apply to inrole's loaders."""
    transformers.logging.disable_progress_bar()
    hidden_prefixes = ("💡", "TPU available", "The following callbacks returned", "Loading `train_dataloader`")
    logging.getLogger("lightning.pytorch.utilities.rank_zero").addFilter(
        lambda record: not record.getMessage().startswith(hidden_prefixes)
    )
    for message in (
        ".*smaller than the logging interval",
        ".*LeafSpec",
        ".*in eval mode at the start of training",  # a frozen encoder
        ".*The dirpath has changed",
        ".*Total length of `list` across ranks is zero",
        ".*Couldn't infer the batch indices",
        ".*`tensorboardX` has been removed",
        ".*LightningCLI's args parameter",
    ):
        warnings.filterwarnings("ignore", message)
