"""Small copies of public architectures train as they do in torch."""

import pytest
import torch
import transformers
from torch import nn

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
    values = torch.randn(ROWS, 200)
    return {"input_values": values, "attention_mask": padding_mask(200), "labels": classes()}


def texts():
    ids, mask = torch.randint(3, WORDS, (ROWS, 7)), padding_mask(7)
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


ENCODER = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=12)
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
    "ViTForImageClassification": (images, dict(ENCODER, image_size=24, patch_size=8)),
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
        dict(ENCODER, conv_dim=[6, 6], conv_stride=[5, 2], conv_kernel=[10, 3])
        | dict(num_conv_pos_embeddings=4, num_conv_pos_embedding_groups=2)
        | dict(attention_dropout=0.0, mask_time_prob=0.0, layerdrop=0.0),
    ),
    "T5ForConditionalGeneration": (
        texts,
        dict(vocab_size=WORDS, d_model=12, d_kv=4, d_ff=10, num_layers=1, num_heads=2)
        | dict(dropout_rate=0.0, decoder_start_token_id=0),
    ),
    "Qwen2ForCausalLM": (texts, dict(ENCODER, vocab_size=WORDS, num_key_value_heads=1)),
    "RobertaForMaskedLM": (texts, dict(ENCODER, vocab_size=WORDS)),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture(name):
    torch.manual_seed(0)
    kind, (make_batch, options) = getattr(transformers, name), ARCHITECTURES[name]
    model, batch = randomised(kind(kind.config_class(num_labels=3, **options))), make_batch()
    for layer in model.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0  # the masks would not be torch's
    assert_trains_like_torch(model, [*batch.values()], keywords=[*batch], tolerance=1e-4)
