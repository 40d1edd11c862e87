"""From the settings of `ResponseGenerator`, which describes them, to its model."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

import psutil
import torch
from torch import nn

from inrole.models.base import DialogueModel
from inrole.models.checkpoint import create_encoder, load_encoder, load_model, load_pretrained, wrap_network
from inrole.models.hf import loading
from inrole.models.hf.architectures import TransformerConfig
from inrole.models.hf.lora import MIN_CHECKPOINTING_PARAMETERS, Lora
from inrole.models.hf.model import HFDialogueModel
from inrole.models.hf.precision import convert_weights
from inrole.models.hub import find_saved_model
from inrole.models.inputs.histories import EncoderSettings
from inrole.models.inputs.layout import Layout, PersonaOrder
from inrole.models.scratch.adapter import NetworkModel, create_network_layout
from inrole.models.scratch.network import Network
from inrole.models.scratch.vocabulary import TokenPrior, Vocabulary
from inrole.models.speaker.encoder import SpeakerEncoder

DEFAULT_BACKBONE = "distilbert/distilgpt2"
DEFAULT_PROFILE_TOKENS = 4
AUTO_BACKBONE = "auto"
MIN_BYTES_FOR_LARGER_MODEL = 12 * 2**30

_LAYOUT_OPTIONS = ("persona_order", "context_turns", "max_positions", "row_replies")
_HF_ONLY_OPTIONS = (
    *("init_from", "encoder", "train_encoder", "profile_tokens", "retrieve", "cache_replies"),
    *("from_scratch", "lora", "gradient_checkpointing"),
)


@dataclass(frozen=True)
class ModelConfig:
    """The arguments of `ResponseGenerator` that define its model. That class documents them."""

    backbone: str | None
    network: Network | None
    persona_order: PersonaOrder | None
    context_turns: int | None
    max_positions: int | None
    row_replies: int | None
    chat_template: bool
    dropout: float | None
    init_from: str | None
    encoder: EncoderSettings | None
    train_encoder: bool
    profile_tokens: int | None
    retrieve: int | None
    cache_replies: int | None
    from_scratch: TransformerConfig | None
    lora: Lora | None
    gradient_checkpointing: bool | None
    loaded_backbone: tuple[Any, Any] | None = None  # the model and the tokenizer, if `backbone` was in memory

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """Select the fields from `arguments`, in which objects may be plain data, as a checkpoint stores them."""
        values: dict[str, Any] = {field.name: arguments.get(field.name) for field in fields(cls)}
        if not isinstance(values["backbone"], str | os.PathLike | None):
            values["loaded_backbone"] = loading.check_loaded_backbone(values["backbone"])
            values["backbone"] = f"<{values['loaded_backbone'][0].config.model_type} in memory>"
        for name, dataclass_type in (("encoder", EncoderSettings), ("lora", Lora)):
            if isinstance(values[name], dict):
                values[name] = dataclass_type(**values[name])
        for name in ("backbone", "init_from"):
            values[name] = str(values[name]) if values[name] else None
        if values["backbone"] == AUTO_BACKBONE:
            values["backbone"] = select_chat_backbone()
        if values["network"]:
            values["network"] = Network.from_spec(values["network"])
        elif not values["backbone"] and "vocabulary" not in (values["from_scratch"] or ()):
            values["backbone"] = DEFAULT_BACKBONE
        return cls(**values)

    @property
    def layout_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _LAYOUT_OPTIONS}

    def resolve_defaults(self, model: DialogueModel) -> Self:
        """A copy with the values that `model`, which was built from this config, has for the options left at `None`."""
        return replace(
            self,
            **{name: getattr(model.layout, name) for name in _LAYOUT_OPTIONS},
            profile_tokens=model.layout.slots,
            retrieve=model.speaker.retrieve if model.speaker else 0,
            cache_replies=model.ngram_cache.reply_count if model.ngram_cache else 0,
            lora=model.adapter.settings if model.adapter else None,
            network=model.network if isinstance(model, NetworkModel) else None,
        )


def has_gpu() -> bool:
    """Counting devices does not start CUDA, after which a notebook could not fork."""
    return torch.cuda.device_count() > 0


def select_chat_backbone() -> str:
    """The larger chat model if this machine has the memory to train it, and otherwise the smaller one."""
    has_capacity = has_gpu() or psutil.virtual_memory().total >= MIN_BYTES_FOR_LARGER_MODEL
    return f"HuggingFaceTB/SmolLM2-{360 if has_capacity else 135}M-Instruct"


def build_model(config: ModelConfig) -> DialogueModel:
    """Load or create the model of `config`. A saved backbone provides the layout options that are `None`."""
    saved_model = None
    saved_path = find_saved_model(config.backbone) if config.backbone and not config.loaded_backbone else None
    if saved_path:
        # Not strict, because a subclass may have added weights to the model.
        saved_model = load_model(saved_path, config.dropout, has_gpu(), config.network, strict=False)
        unset_names = [name for name, value in config.layout_options.items() if value is None]
        config = replace(config, **{name: getattr(saved_model.layout, name) for name in unset_names})
    elif config.backbone and config.network:
        raise ValueError(f"A network is trained from scratch, and takes nothing from the backbone {config.backbone}.")

    if isinstance(saved_model, NetworkModel):
        saved_model.layout = create_network_layout(saved_model.tokenizer, **config.layout_options)
        return _configure_network(saved_model, config)
    if config.network:
        return _configure_network(NetworkModel(config.network, **config.layout_options), config)
    assert saved_model is None or isinstance(saved_model, HFDialogueModel)
    return _build_hf_model(config, saved_model)


def _configure_network(model: NetworkModel, config: ModelConfig) -> NetworkModel:
    for name in _HF_ONLY_OPTIONS:
        if getattr(config, name):
            raise ValueError(f"{name} is a setting for Hugging Face models, not for {model.kind}. Leave it out.")
    for module in model.modules():
        if isinstance(module, nn.Dropout) and config.dropout is not None:
            module.p = config.dropout
    return model


def _build_hf_model(config: ModelConfig, saved_model: HFDialogueModel | None) -> HFDialogueModel:
    _validate_hf_options(config, is_saved=saved_model is not None)
    encoder = None
    if config.encoder:
        encoder = create_encoder(config.encoder, config.dropout)
    elif config.init_from:
        encoder = load_encoder(config.init_from, config.dropout)

    if config.profile_tokens is not None:
        slots = config.profile_tokens
    elif encoder:
        slots = DEFAULT_PROFILE_TOKENS
    else:
        slots = saved_model.layout.slots if saved_model else 0

    model = _load_or_create_model(config, saved_model, slots)
    if config.from_scratch:
        model.add_module("prior", TokenPrior(model.network, model.tokenizer, model.layout.template.stop))
    if config.backbone and config.lora:
        _add_lora(model, config.lora, None if config.loaded_backbone else config.backbone)
        if not has_gpu():
            convert_weights(model.network, torch.float32)
    use_checkpointing = config.gradient_checkpointing
    if use_checkpointing is None:
        use_checkpointing = bool(model.adapter) and model.network.num_parameters() >= MIN_CHECKPOINTING_PARAMETERS
    if use_checkpointing:
        model.network.activation_checkpointing_enable({"use_reentrant": False})
    _configure_speaker(model, config, encoder)
    if config.cache_replies:
        model.add_ngram_cache(config.cache_replies)
    elif config.cache_replies == 0:
        model.ngram_cache = None
    return model


def _validate_hf_options(config: ModelConfig, is_saved: bool) -> None:
    if config.init_from and config.encoder:
        raise ValueError(
            f"Set init_from or encoder, not both: init_from={config.init_from!r} includes its own encoder."
        )
    for name in ("profile_tokens", "retrieve", "cache_replies"):
        value = getattr(config, name)
        if value is not None and value < 0:
            raise ValueError(f"{name} must be at least 0, not {value}.")
    backbone = config.backbone
    if config.from_scratch and (config.lora or is_saved or config.loaded_backbone):
        raise ValueError(f"from_scratch discards the weights of {backbone}, which you mean to train on. Leave it out.")
    if config.from_scratch and backbone and "vocabulary" in config.from_scratch:
        raise ValueError(f"from_scratch learns a vocabulary, so it takes nothing from {backbone}. Leave one out.")


def _load_or_create_model(config: ModelConfig, saved_model: HFDialogueModel | None, slots: int) -> HFDialogueModel:
    options: dict[str, Any] = config.layout_options | {"slots": slots}
    if saved_model:
        layout = Layout.for_model(
            saved_model.network.config,
            saved_model.tokenizer,
            saved_model.capabilities,
            use_chat_template=False,
            **options,
        )
        saved_layout = saved_model.layout
        if layout.persona_order == saved_layout.persona_order:  # a resumed run must get the same rows
            layout = replace(layout, branching=saved_layout.branching, compact_set=saved_layout.compact_set)
        saved_model.layout = replace(layout, template=saved_layout.template)
        return saved_model
    half = config.lora is not None and (has_gpu() or config.lora.load_in_4bit)  # a frozen base needs no fp32 there
    if config.loaded_backbone:
        network, tokenizer = config.loaded_backbone
        loading.prepare_loaded_model(network, config.dropout, half)
        return wrap_network(network, tokenizer, use_chat_template=config.chat_template, **options)
    if config.backbone:
        return load_pretrained(
            config.backbone,
            config.dropout,
            config.from_scratch,
            half,
            use_chat_template=config.chat_template,
            **options,
        )
    assert config.from_scratch
    return _create_transformer(config.from_scratch, config.dropout, **options)


def _configure_speaker(model: HFDialogueModel, config: ModelConfig, encoder: SpeakerEncoder | None) -> None:
    saved_speaker = model.speaker
    slots = model.layout.slots
    retrieve = config.retrieve
    if retrieve is None:
        retrieve = saved_speaker.retrieve if saved_speaker else 0

    if saved_speaker and not encoder and saved_speaker.slots == slots:
        saved_speaker.retrieve = retrieve
    elif slots or retrieve:
        encoder = encoder or (saved_speaker.encoder if saved_speaker else None)
        if slots and not encoder:
            raise ValueError(
                f"A profile needs an encoder, since profile_tokens={slots}. Set init_from to a checkpoint of "
                "pre-training, or set encoder to go without pre-training, or set profile_tokens to 0."
            )
        model.add_speaker(encoder, retrieve)
    else:
        model.speaker = None
    if model.speaker:
        model.speaker.train_encoder(config.train_encoder)


def _create_transformer(size: TransformerConfig, dropout: float | None, **settings: Any) -> HFDialogueModel:
    """An encoder-decoder that has an untrained tokenizer. `settings` go to `Layout.for_model`."""
    vocabulary = Vocabulary(size["vocabulary"])
    config = loading.prepare_config(loading.create_seq2seq_config(vocabulary.tokenizer, size), dropout)
    model = wrap_network(loading.load_language_model("", config, random=True), vocabulary.tokenizer, **settings)
    model.vocabulary = vocabulary
    return model


def _add_lora(model: HFDialogueModel, lora: Lora, backbone: str | None) -> None:
    if backbone is None:
        if lora.load_in_4bit:
            raise ValueError("lora.load_in_4bit needs a backbone that can be loaded again. Give a name or a directory.")
        model.add_lora(lora, None)
    elif not model.adapter:
        base = str(Path(backbone).resolve()) if Path(backbone).exists() else backbone.removeprefix("hf://")
        model.add_lora(lora, base, loading.get_cached_revision(base))
    elif lora != model.adapter.settings:
        raise ValueError(f"{backbone} was trained with {model.adapter.settings}. Keep those, or export it first.")
