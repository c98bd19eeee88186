"""Small copies of public architectures train as they do in torch."""

import pytest
import torch
import transformers
from torch import nn

import firmstep
from engine.compare import assert_trains_like_torch, randomised

ROWS, WORDS = 4, 23


def classes(*shape):
    return torch.randint(3, (ROWS, *shape))


def padding_mask(length):
    return (torch.arange(length) < torch.tensor([[1.0], [0.4], [0.7], [0.3]]) * length).long()


def images():
    return {"pixel_values": torch.randn(ROWS, 3, 24, 24), "labels": classes()}


def pixels():
    return images() | {"labels": classes(24, 24)}


def spectra():
    return {"input_features": torch.randn(ROWS, 5, 20), "labels": classes()}


def sounds():
    values = torch.randn(ROWS, 2100)
    return {"input_values": values, "attention_mask": padding_mask(2100), "labels": classes()}


def spectrograms():
    return {"input_values": torch.randn(ROWS, 20, 12), "labels": classes()}


def series():
    return {"past_values": torch.randn(ROWS, 16, 2), "future_values": torch.randn(ROWS, 4, 2)}


def captions():
    return {"input_ids": texts()["input_ids"], "pixel_values": images()["pixel_values"]}


def texts():
    ids, mask = torch.randint(3, WORDS, (ROWS, 7)), padding_mask(7)
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


ENCODER = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=12)
DECODER = dict(ENCODER, vocab_size=WORDS, num_key_value_heads=1)
PATCHES = dict(ENCODER, image_size=24, patch_size=8)
BOTH_HALVES = dict(d_model=12, encoder_layers=1, decoder_layers=1, dropout=0.0)
BOTH_HALVES |= dict(encoder_attention_heads=2, decoder_attention_heads=2)
MAMBA = dict(vocab_size=WORDS, hidden_size=8, state_size=4, num_hidden_layers=1, use_cache=False)
ARCHITECTURES = {
    "ResNetForImageClassification": (
        images,
        dict(embedding_size=6, hidden_sizes=[6, 10], depths=[2, 2], layer_type="basic"),
    ),
    "ConvNextForImageClassification": (
        images,
        dict(num_stages=2, hidden_sizes=[6, 10], depths=[1, 1]),
    ),
    "SwinForImageClassification": (
        images,
        dict(image_size=24, patch_size=2, embed_dim=6, depths=[2, 1], num_heads=[2, 2])
        | dict(window_size=4, drop_path_rate=0.0),
    ),
    "ViTForImageClassification": (images, PATCHES),
    "SegformerForSemanticSegmentation": (
        pixels,
        dict(num_encoder_blocks=2, depths=[1, 1], hidden_sizes=[6, 8], decoder_hidden_size=6)
        | dict(sr_ratios=[2, 1], drop_path_rate=0.0),
    ),
    "WhisperForAudioClassification": (
        spectra,
        dict(num_mel_bins=5, max_source_positions=10, d_model=12, encoder_layers=1)
        | dict(encoder_attention_heads=2, encoder_ffn_dim=10),
    ),
    "Wav2Vec2ForSequenceClassification": (
        sounds,
        dict(ENCODER, conv_dim=[6, 6], conv_stride=[10, 8], conv_kernel=[10, 3])
        | dict(num_conv_pos_embeddings=4, num_conv_pos_embedding_groups=2)
        | dict(attention_dropout=0.0, mask_time_prob=0.0, layerdrop=0.0),
    ),
    "T5ForConditionalGeneration": (
        texts,
        dict(vocab_size=WORDS, d_model=12, d_kv=4, d_ff=10, num_layers=1, num_heads=2)
        | dict(dropout_rate=0.0, decoder_start_token_id=0),
    ),
    "Qwen2ForCausalLM": (texts, DECODER),
    "RobertaForMaskedLM": (texts, dict(ENCODER, vocab_size=WORDS)),
    "MixtralForCausalLM": (
        texts,
        dict(DECODER, experts_implementation="batched_mm", output_router_logits=True),
    ),
    "Gemma2ForCausalLM": (texts, dict(DECODER, head_dim=4, sliding_window=6)),
    "MambaForCausalLM": (texts, MAMBA),
    "Mamba2ForCausalLM": (texts, dict(MAMBA, num_heads=4, head_dim=4, n_groups=1, chunk_size=4)),
    "ModernBertForMaskedLM": (texts, dict(ENCODER, vocab_size=WORDS, pad_token_id=0)),
    "BartForConditionalGeneration": (
        texts,
        dict(BOTH_HALVES, vocab_size=WORDS, encoder_ffn_dim=10, decoder_ffn_dim=10),
    ),
    "PatchTSTForPrediction": (
        series,
        dict(num_input_channels=2, context_length=16, patch_length=4, prediction_length=4)
        | dict(d_model=8, num_hidden_layers=1, ffn_dim=10, loss="mse"),
    ),
    "Dinov2ForImageClassification": (images, dict(PATCHES, image_size=32)),
    "ASTForAudioClassification": (
        spectrograms,
        dict(ENCODER, patch_size=4, max_length=20, num_mel_bins=12, time_stride=3),
    ),
    "CLIPModel": (
        captions,
        dict(text_config=dict(ENCODER, vocab_size=WORDS, eos_token_id=2), vision_config=PATCHES),
    ),
}
BACKBONE = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
REFUSED = {
    "BloomForCausalLM": (texts, dict(vocab_size=WORDS), r"BloomGelu.* autograd\.Function"),
    "DetrModel": (
        lambda: {"pixel_values": images()["pixel_values"]},
        dict(BOTH_HALVES, backbone_config=BACKBONE),
        "DetrEncoderLayer.* reads a tensor's value",
    ),
    "MixtralForCausalLM": (texts, DECODER, "MixtralExperts.* aten.histc"),
}


def build(name, options):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    model = randomised(kind(kind.config_class(num_labels=3, **options)))
    for layer in model.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0  # the masks would not be torch's
    return model


class Contrastive(nn.Sequential):
    def forward(self, **batch):
        outputs = self[0](**batch, return_loss=True)
        return outputs.loss, outputs.image_embeds


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture(name):
    make_batch, options = ARCHITECTURES[name]
    model, batch = build(name, options), make_batch()
    model = Contrastive(model) if make_batch is captions else model
    assert_trains_like_torch(model, [*batch.values()], keywords=[*batch], tolerance=1e-4)


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_layer_and_the_cause(name):
    make_batch, options, cause = REFUSED[name]
    with pytest.raises(firmstep.InvalidArgument, match=cause):
        firmstep.compile(build(name, options), make_batch())
