"""A tiny form of each of Diffusers' autoencoders that has a Conv3d."""

from typing import NamedTuple

import diffusers


class Tiny(NamedTuple):
    config: dict
    video: tuple = (1, 3, 5, 16, 24)
    tiling: dict | None = None
    """Attributes that make the video several tiles. None if the class cannot tile."""
    kind: str | None = None
    """The class, where it is not the entry's name."""
    is_causal_site: bool = False
    can_run_whole: bool = True


def tiles(**sizes):
    """Square tiles: `tiles(sample_min=8)` sets `tile_sample_min_height` and `_width`."""
    sides = ("height", "width")
    return {f"tile_{name}_{side}": size for name, size in sizes.items() for side in sides}


def blocks(count, down, up):
    return {"down_block_types": (down,) * count, "up_block_types": (up,) * count}


STRIDED = tiles(sample_min=16, sample_stride=12)
OVERLAPPING = tiles(sample_min=16, latent_min=4, overlap_factor=0.25)
NARROW = {"block_out_channels": (8, 8, 16), "latent_channels": 4, "layers_per_block": 1}
GROUPED = NARROW | {"norm_num_groups": 2}
WAN = {
    "base_dim": 8,
    "z_dim": 4,
    "dim_mult": [1, 2, 2],
    "num_res_blocks": 1,
    "temperal_downsample": [True, True],
}
WAN_22 = WAN | {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12}
HUNYUAN = NARROW | {"spatial_compression_ratio": 4, "temporal_compression_ratio": 2}
LTX = {
    "latent_channels": 4,
    "block_out_channels": (8, 16),
    "decoder_block_out_channels": (8, 16),
    "layers_per_block": (1, 1, 1),
    "decoder_layers_per_block": (1, 1, 1),
    "decoder_inject_noise": (False, False, False),
    "patch_size": 1,
    "spatio_temporal_scaling": (True, True),
    "decoder_spatio_temporal_scaling": (True, True),
}
H3 = GROUPED | {
    "spatial_downsample_factors": (2, 2, 1),
    "temporal_downsample_factors": (2, 2, 1),
    "decoder_num_layers": 1,
    "decoder_num_attention_heads": 2,
    "decoder_attention_head_dim": 24,
    "latents_mean": (0.0,) * 4,
    "latents_std": (1.0,) * 4,
}
H3_TILES = tiles(sample_min=16, sample_min_overlap=4)

AUTOENCODERS = {
    "AutoencoderKLAllegro": Tiny(
        GROUPED
        | blocks(3, "AllegroDownBlock3D", "AllegroUpBlock3D")
        | {
            "temporal_downsample_blocks": (True, True, False),
            "temporal_upsample_blocks": (False, True, True),
        },
        (1, 3, 8, 16, 24),
        {"kernel": (8, 16, 16), "stride": (4, 8, 8)}
        | {"tile_overlap_t": 4, "tile_overlap_h": 8, "tile_overlap_w": 8},
        can_run_whole=False,
    ),
    "AutoencoderKLCogVideoX": Tiny(
        GROUPED | blocks(3, "CogVideoXDownBlock3D", "CogVideoXUpBlock3D"),
        (1, 3, 17, 16, 24),
        OVERLAPPING,
    ),
    # It has `enable_tiling`, but nothing reads what that sets.
    "AutoencoderKLCosmos": Tiny(
        {
            "latent_channels": 4,
            "encoder_block_out_channels": (8, 8, 16),
            "decode_block_out_channels": (8, 16, 16),
            "num_layers": 1,
        },
        (1, 3, 9, 16, 24),
    ),
    # Its encoder steps from tile to tile by latent sizes, which must then divide into latents too.
    "AutoencoderKLHunyuanImageRefiner": Tiny(
        HUNYUAN | {"spatial_compression_ratio": 2},
        (1, 3, 3, 8, 24),
        tiles(sample_min=16),
    ),
    "AutoencoderKLHunyuanVideo": Tiny(
        GROUPED
        | blocks(3, "HunyuanVideoDownBlock3D", "HunyuanVideoUpBlock3D")
        | {"spatial_compression_ratio": 4},
        tiling=STRIDED,
    ),
    "AutoencoderKLHunyuanVideo15": Tiny(HUNYUAN, tiling=tiles(sample_min=16, latent_min=4)),
    "AutoencoderKLKVAEVideo": Tiny(
        {"ch": 32, "ch_mult": (1, 1, 1), "num_res_blocks": 1, "z_channels": 4}, (1, 3, 5, 8, 16)
    ),
    "AutoencoderKLLTXVideo": Tiny(
        LTX
        | {
            "down_block_types": ("LTXVideoDownBlock3D",) * 2,
            "downsample_type": ("conv",) * 2,
            "upsample_residual": (False,) * 2,
            "upsample_factor": (1, 1),
        },
        tiling=STRIDED,
    ),
    "AutoencoderKLLTX2Video": Tiny(
        LTX
        | {
            "down_block_types": ("LTX2VideoDownBlock3D",) * 2,
            "downsample_type": ("spatiotemporal",) * 2,
            "decoder_block_out_channels": (16, 32),
            "upsample_type": ("spatiotemporal",) * 2,
            "upsample_residual": (True,) * 2,
            "upsample_factor": (2, 2),
        },
        (1, 3, 5, 20, 32),
        STRIDED,
    ),
    "AutoencoderKLMagvit": Tiny(
        GROUPED | blocks(3, "SpatialTemporalDownBlock3D", "SpatialTemporalUpBlock3D"),
        tiling=STRIDED,
    ),
    "AutoencoderKLMiniMaxH3": Tiny(H3, (1, 3, 22, 16, 24), H3_TILES, is_causal_site=True),
    "AutoencoderKLMiniMaxH3Image": Tiny(H3, (2, 3, 16, 24), H3_TILES, is_causal_site=True),
    "AutoencoderKLMochi": Tiny(
        {
            "encoder_block_out_channels": (32, 32, 32),
            "decoder_block_out_channels": (32, 32, 32),
            "layers_per_block": (1, 1, 1, 1),
            "temporal_expansions": (1, 2),
            "spatial_expansions": (2, 2),
            "add_attention_block": (False, True, True, True),
        },
        tiling=STRIDED,
    ),
    "AutoencoderKLPH3Image": Tiny(H3, (2, 3, 1, 16, 24), H3_TILES, is_causal_site=True),
    "AutoencoderKLQwenImage": Tiny(WAN, tiling=STRIDED, is_causal_site=True),
    "AutoencoderKLTemporalDecoder": Tiny(
        {"block_out_channels": (32, 32), "down_block_types": ("DownEncoderBlock2D",) * 2},
        (3, 3, 8, 16),
    ),
    "AutoencoderKLWan": Tiny(
        WAN | {"scale_factor_spatial": 4}, tiling=STRIDED, is_causal_site=True
    ),
    "Wan-2.2": Tiny(
        WAN_22 | {"scale_factor_spatial": 8},
        (1, 3, 5, 16, 40),
        tiles(sample_min=16, sample_stride=16),
        kind="AutoencoderKLWan",
        is_causal_site=True,
    ),
    "AutoencoderVidTok": Tiny(
        {"ch": 8, "ch_mult": [1, 2, 2, 2], "num_res_blocks": 1},
        (1, 3, 8, 16, 32),
        tiles(sample_min=16, latent_min=2),
    ),
    "Kandinsky6SRVAE": Tiny(
        {
            "latent_channels": 4,
            "encoder_block_out_channels": (8, 8, 16, 16),
            "decoder_block_out_channels": (8, 8, 16, 16),
            "layers_per_block": 1,
        }
    ),
}


def build(name, *, tiled):
    tiny = AUTOENCODERS[name]
    model = getattr(diffusers, tiny.kind or name)(**tiny.config)
    model.use_tiling = tiled
    for attribute, value in tiny.tiling.items() if tiled else ():
        assert hasattr(model, attribute)
        setattr(model, attribute, value)
    return model
